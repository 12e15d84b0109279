"""An image or a video that has been decoded already, which a processor takes in place of its source."""

from dataclasses import dataclass
from typing import TypeGuard

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tiled:
    tiles: Tensor  # (tiles or frames, 3, size, size), normalised
    times: list[float] | None  # of a video's frames, if they are known

    def __len__(self) -> int:
        return len(self.tiles)


def is_tiled(value: object) -> TypeGuard[Tiled]:
    return isinstance(getattr(value, "tiles", None), Tensor)
