"""Decode media ahead of the processor, so that each is decoded once however often it is sent."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from nemotron_h_vl.media.images import ImageSource
from nemotron_h_vl.media.tiled import Kind, Tiled
from nemotron_h_vl.media.video_sampling import Metadata
from nemotron_h_vl.media.videos import VideoSource
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.multimodal.reading import Opened
from nemotron_h_vl.prompts.messages import no_encoder_error
from nemotron_h_vl.sound.sources import SoundSource

Source: TypeAlias = ImageSource | VideoSource | SoundSource | Tiled


class MediaItem(NamedTuple):
    kind: Kind
    source: Source
    metadata: Metadata | None = None  # for a video that is given as frames


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoded(Tiled):
    """Stands for its source in a message, for the processor or a `Conversation`. Its size does not depend on it."""

    item: MediaItem
    decoder: "MediaDecoder"


class MediaDecoder:
    """Holds the processor's settings as they are now. `options` are those of a call of the processor."""

    def __init__(self, processor: MultimodalProcessor, options: Mapping[str, object]) -> None:
        self.reader = copy.deepcopy(processor._reader(dict(options)))
        self.limits = self.reader.limits
        self.kinds = tuple(processor.media_kinds)

    def decode(self, items: Sequence[MediaItem]) -> list[Decoded]:
        """The items are for one prompt, and are counted against its limits before any is decoded.

        A source that is `Decoded` comes back as it is, unless other settings made it.
        """
        opened = [self._open(item) for item in items]
        self._check_size(opened)
        return [self._finish(item, each) for item, each in zip(items, opened, strict=True)]

    def _settings_for(self, item: MediaItem) -> tuple[object, ...]:
        """All that decides what is decoded, apart from the source."""
        return item.kind, self.reader.settings_for(item.kind), _timing(item.metadata)

    def _open(self, item: MediaItem) -> Opened:
        if item.kind not in self.kinds:
            raise no_encoder_error(item.kind)
        source = item.source
        if isinstance(source, Decoded):
            if source.decoder._settings_for(source.item) == self._settings_for(item):
                return source
            source = source.item.source
        return self.reader.open(item.kind, source, item.metadata)

    def _check_size(self, opened: Sequence[Opened]) -> None:
        size = self.reader.total_size(opened)
        shorten = self.reader.shorten
        self.reader.check_totals(size, "The messages have", shorten)
        subject = f"The messages have at least {size.tokens:,} tokens"
        self.limits.enforce("max_prompt_tokens", size.tokens, subject, shorten)

    def _finish(self, item: MediaItem, opened: Opened) -> Decoded:
        if isinstance(opened, Decoded):
            return opened
        if isinstance(item.source, Decoded):
            _check_source_unchanged(item.source)
            item = item._replace(source=item.source.item.source)
        item = item._replace(metadata=_timing(item.metadata))
        return Decoded(**vars(self.reader.decode(opened)), item=item, decoder=self)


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
    if not again.equals(earlier):
        raise ValueError(
            f"New settings need an earlier {earlier.item.kind} to be decoded again, but it has changed since: "
            f"{earlier.item.source!r:.100}. Restore the settings, or replace its part in the messages."
        )
