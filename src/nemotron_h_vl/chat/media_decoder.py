"""Decode images and videos ahead of the processor, so that each is decoded once however often it is sent."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, cast

import torch

from nemotron_h_vl.media.images import ImageSource, Picture
from nemotron_h_vl.media.tiled import Tiled
from nemotron_h_vl.media.video_sampling import Metadata
from nemotron_h_vl.media.videos import Video, VideoSource
from nemotron_h_vl.nano.processing_nemotron_h_vl import SHORTEN, NemotronNanoVLV2Processor
from nemotron_h_vl.nano.video_processing import tile_videos

Source: TypeAlias = ImageSource | VideoSource | Tiled


class MediaItem(NamedTuple):
    kind: Literal["image", "video"]
    source: Source
    metadata: Metadata | None = None  # for a video that is given as frames


@dataclass(frozen=True, eq=False)
class Decoded(Tiled):
    """Stands for its source in a message, for the processor or a `Conversation`. Its size does not depend on it."""

    item: MediaItem
    decoder: "MediaDecoder"


class MediaDecoder:
    """Holds the processor's settings as they are now. `options` are those of a call of the processor."""

    def __init__(self, processor: NemotronNanoVLV2Processor, options: Mapping[str, object]) -> None:
        self.image_processor = copy.deepcopy(processor.image_processor)
        self.limits, self.sampling = processor._take_media_options(dict(options))

    def decode(self, items: Sequence[MediaItem]) -> list[Decoded]:
        """The items are for one prompt, and are counted against its limits before any is decoded.

        A source that is `Decoded` comes back as it is, unless other settings made it.
        """
        opened = [self._open(item) for item in items]
        self._check_size(opened)
        return [self._finish(item, reader) for item, reader in zip(items, opened, strict=True)]

    def _settings_for(self, item: MediaItem) -> tuple[object, ...]:
        """All that decides the tiles and the times, apart from the source."""
        processor = self.image_processor
        shared = (item.kind, processor.image_size, processor.norm_mean, processor.norm_std)
        if item.kind == "image":
            return (*shared, processor.use_thumbnail, self.limits.max_num_tiles)
        return (*shared, processor.for_vllm, vars(self.sampling), _timing(item.metadata))

    def _open(self, item: MediaItem) -> Decoded | Picture | Video:
        source = item.source
        if isinstance(source, Decoded):
            if source.decoder._settings_for(source.item) == self._settings_for(item):
                return source
            source = source.item.source
        if item.kind == "image":
            return Picture(cast(ImageSource, source), self.limits)
        return Video(cast(VideoSource, source), item.metadata, self.sampling, self.limits)

    def _check_size(self, opened: Sequence[Decoded | Picture | Video]) -> None:
        tiles = 0
        for reader in opened:
            if isinstance(reader, Picture):
                tiles += self.image_processor.fewest_tiles(reader, self.limits)
            else:
                tiles += len(reader)
        tokens = tiles * self.image_processor.num_image_token
        self.limits.enforce("max_total_tiles", tiles, f"The messages have {tiles:,} tiles and frames", SHORTEN)
        self.limits.enforce("max_prompt_tokens", tokens, f"The messages have at least {tokens:,} tokens", SHORTEN)

    def _finish(self, item: MediaItem, reader: Decoded | Picture | Video) -> Decoded:
        if isinstance(reader, Decoded):
            return reader
        if isinstance(item.source, Decoded):
            _check_source_unchanged(item.source)
            item = item._replace(source=item.source.item.source)
        item = item._replace(metadata=_timing(item.metadata))
        if isinstance(reader, Video):
            return Decoded(tile_videos([reader], self.image_processor), reader.times, item, self)
        tiles = self.image_processor.cut_tiles(reader.read(), self.limits.max_num_tiles)
        return Decoded(tiles, None, item, self)


def _timing(metadata: Metadata | None) -> Metadata | None:
    """A copy of the fields that sampling reads, in a form that can be compared."""
    if metadata is None:
        return None
    indices = metadata.get("frames_indices")
    return {
        "fps": metadata.get("fps"),
        "frames_indices": None if indices is None else torch.as_tensor(indices).tolist(),
    }


def _check_source_unchanged(earlier: Decoded) -> None:
    """Decoding it as before tells, and costs nothing in a conversation whose settings stay the same."""
    (again,) = earlier.decoder.decode([earlier.item])
    if again.times != earlier.times or not torch.equal(again.tiles, earlier.tiles):
        raise ValueError(
            f"New settings need an earlier {earlier.item.kind} to be decoded again, but it has changed since: "
            f"{earlier.item.source!r:.100}. Restore the settings, or replace its part in the messages."
        )
