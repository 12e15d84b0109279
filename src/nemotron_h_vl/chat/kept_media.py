"""A message keeps what the model was shown, whatever becomes of the file or the array afterwards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

from nemotron_h_vl.chat.media_decoder import Decoded, MediaDecoder, MediaItem, Source
from nemotron_h_vl.media.images import each_image
from nemotron_h_vl.media.tiled import KINDS, Kind
from nemotron_h_vl.media.video_sampling import Metadata
from nemotron_h_vl.media.videos import each_metadata, each_video
from nemotron_h_vl.prompts.messages import GivenMessage, Part, content_parts, copy_message, read_chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS
from nemotron_h_vl.sound.sources import each_sound

EACH_ITEM: dict[Kind, Callable[[Any], Iterator[Source]]] = {
    "image": each_image,
    "video": each_video,
    "audio": each_sound,
}


class KeptPart(dict[str, Any]):
    """Reads, compares and serialises as the caller's own part, and also holds what was decoded from its source."""

    def __init__(self, part: Mapping[str, Any], source: object, decoded: list[Decoded]) -> None:
        super().__init__()
        for key, value in part.items():
            self[key] = dict(value) if isinstance(value, Mapping) else value
        self.source = source
        self.decoded = decoded

    def stands_for(self, source: object) -> bool:
        """False once the caller has put another source into the part."""
        if isinstance(source, str) and isinstance(self.source, str):
            return source == self.source
        if isinstance(source, dict) and isinstance(self.source, dict):  # samples, with their rate
            is_same_rate = source.get("sampling_rate") == self.source.get("sampling_rate")
            return is_same_rate and source.get("array") is self.source.get("array")
        return source is self.source

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self, self.source, self.decoded)

    def __reduce__(self) -> tuple[type[Part], tuple[Part]]:
        return dict, (dict(self),)


class KeptMedia(NamedTuple):
    messages: list[GivenMessage]  # for the caller. One that had anything to decode is a copy, with `KeptPart`s
    for_processor: list[GivenMessage]  # with what was decoded in place of each source


class _MediaPart(NamedTuple):
    message: int
    position: int  # in the message's content
    part: Part
    kind: Kind
    source: object
    items: Sequence[Source]  # what the source holds, which is nearly always one thing


def keep_media(messages: Sequence[GivenMessage], decoder: MediaDecoder, video_metadata: object) -> KeptMedia:
    """Decodes the parts that are new or were edited. The caller's own messages and parts stay as they are."""
    parts = _find_media_parts(messages)
    all_decoded = iter(decoder.decode(_list_items(parts, video_metadata)))
    kept = KeptMedia(list(messages), list(messages))
    for found in parts:
        decoded = list(islice(all_decoded, len(found.items)))
        _replace_part(kept.for_processor, found, {"type": found.kind, found.kind: decoded})
        if any(new is not old for new, old in zip(decoded, found.items, strict=True)):
            _replace_part(kept.messages, found, KeptPart(found.part, found.source, decoded))
    return kept


def _find_media_parts(messages: Sequence[GivenMessage]) -> list[_MediaPart]:
    """In the order of the prompt. Media in a message of another role are left for the processor to refuse."""
    copies = [copy_message(message) for message in messages]
    found = []
    for role in ("system", "user"):
        for index, message in enumerate(copies):
            if message["role"] == role and isinstance(message.get("content"), list | tuple):
                found += _media_parts_of(message["content"], index)
    return found


def _media_parts_of(content: Sequence[Part], message: int) -> list[_MediaPart]:
    found = []
    for position, part in enumerate(content):
        chat = read_chat([{"role": "user", "content": [part]}], MEDIA_OPTIONS)
        for kind in KINDS:
            for source in chat.sources(kind):
                if isinstance(part, KeptPart) and part.stands_for(source):
                    items: Sequence[Source] = part.decoded
                else:
                    items = list(EACH_ITEM[kind](source))
                found.append(_MediaPart(message, position, part, kind, source, items))
    return found


def _list_items(parts: Sequence[_MediaPart], video_metadata: object) -> list[MediaItem]:
    """The n-th video gets the n-th entry of the metadata. Further entries are for the videos of later turns."""
    videos = sum(len(part.items) for part in parts if part.kind == "video")
    entries: list[Metadata | None] = [None] * videos if video_metadata is None else list(each_metadata(video_metadata))
    if len(entries) < videos:
        raise ValueError(
            f"video_metadata describes {len(entries)} video(s), but there are {videos}. Give Conversation() a list "
            "with an entry for each video of any turn, and None for a file."
        )
    remaining = iter(entries)
    items = []
    for part in parts:
        for source in part.items:
            metadata = next(remaining) if part.kind == "video" else None
            items.append(MediaItem(part.kind, source, metadata))
    return items


def _replace_part(messages: list[GivenMessage], found: _MediaPart, new: Part) -> None:
    message = messages[found.message]
    fields = dict(message) if isinstance(message, Mapping) else message.model_dump()
    fields["content"] = content_parts(fields)
    fields["content"][found.position] = new
    messages[found.message] = fields
