"""The way from a caller's media to a model's tensors: open, measure, decode, join."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.limits import LIMIT_NAMES
from nemotron_h_vl.media.tiled import Kind, Tiled, is_tiled
from nemotron_h_vl.media.video_sampling import Metadata
from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.multimodal.image_settings import LimitedImageProcessor
from nemotron_h_vl.prompts.messages import no_encoder_error


class Opened(Protocol):
    """An image, a video or a sound whose headers have been read, or one that is `Tiled` already."""

    @property
    def kind(self) -> Kind: ...


class Size(NamedTuple):
    """Lower bounds, which need no decoding."""

    tiles: int
    tokens: int
    seconds: float = 0.0  # of sound


class MediaReader:
    """Reads media under the options of one call, which it removes from `options`. Each model has a subclass."""

    shorten: ClassVar[str]  # the way out of a limit on tokens

    def __init__(self, image_processor: LimitedImageProcessor, options: dict[str, Any]) -> None:
        self.image_processor = image_processor
        self.limits = image_processor.limits(**{name: options.pop(name, None) for name in LIMIT_NAMES})
        self.sampling = image_processor.sampling(self.limits, options.pop("fps", None), options.pop("num_frames", None))

    def open(self, kind: Kind, source: Any, metadata: Metadata | None = None) -> Opened:
        """Reads no more than the headers."""
        if is_tiled(source):
            if source.kind != kind:
                raise ValueError(f"A decoded {source.kind} was given as {kind}.")
            return source
        if kind == "image":
            return Picture(source, self.limits)
        if kind == "video":
            return self.open_video(source, metadata)
        return self.open_sound(source)

    def open_video(self, source: Any, metadata: Metadata | None) -> Video:
        return Video(source, metadata, self.sampling, self.limits)

    def open_sound(self, source: Any) -> Opened:
        raise no_encoder_error("audio")

    def fit_together(self, items: Sequence[Opened]) -> None:
        """Sees the media of each prompt, before they are measured."""

    def count_image_tokens(self, width: int, height: int) -> int:
        raise NotImplementedError

    def measure(self, item: Opened) -> Size:
        raise NotImplementedError

    def decode(self, item: Opened) -> Tiled:
        raise NotImplementedError

    def join(self, media: Sequence[Tiled]) -> dict[str, Any]:
        """The model's arguments for these media, which are in the order of their placeholders."""
        raise NotImplementedError

    def settings_for(self, kind: Kind) -> tuple[object, ...]:
        """All that decides what `decode` gives, apart from the source."""
        raise NotImplementedError

    def decode_and_join(self, items: Sequence[Opened]) -> tuple[list[Tiled], dict[str, Any]]:
        media = [item if is_tiled(item) else self.decode(item) for item in items]
        return media, self.join(media)

    def total_size(self, items: Iterable[Opened]) -> Size:
        sizes = [self.measure(item) for item in items]
        return Size(
            tiles=sum(size.tiles for size in sizes),
            tokens=sum(size.tokens for size in sizes),
            seconds=sum(size.seconds for size in sizes),
        )

    def check_totals(self, size: Size, subject: str, other_way: str) -> None:
        """`subject` starts the message, as "The call has" does."""
        self.limits.enforce("max_total_tiles", size.tiles, f"{subject} {size.tiles:,} tiles and frames", other_way)
        self.limits.enforce_seconds(size.seconds, f"{subject} sound of at least")
