"""An image, a video or a sound that has been decoded already, which a processor takes in place of its source."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeGuard

from torch import Tensor

Kind: TypeAlias = Literal["image", "video", "audio"]
KINDS: tuple[Kind, ...] = ("image", "video", "audio")


@dataclass(frozen=True, eq=False, kw_only=True)
class Tiled:
    kind: Kind
    tiles: Tensor  # (tiles or frames, 3, height, width), normalised; a sound has none
    times: list[float] | None = None  # of a video's frames, if they are known
    samples: Tensor | None = None  # of a sound, or of a video's own track: mono, at 16 kHz

    def __len__(self) -> int:
        return len(self.tiles)

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + (0 if self.samples is None else self.samples.nbytes)

    def equals(self, other: "Tiled") -> bool:
        if self is other:
            return True
        if self.kind != other.kind or self.times != other.times or not self.tiles.equal(other.tiles):
            return False
        if self.samples is None or other.samples is None:
            return self.samples is other.samples
        return self.samples.equal(other.samples)


def is_tiled(value: object) -> TypeGuard[Tiled]:
    return isinstance(getattr(value, "tiles", None), Tensor)
