"""Messages that were read from a JSON file: check them, and open and decode their images and videos."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from nemotron_h_vl.chat.media_decoder import MediaDecoder, MediaItem
from nemotron_h_vl.cli.attachments import explaining_format
from nemotron_h_vl.cli.preflight import URL
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.prompts.messages import Message, Part, check_content, read_chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS


def media_part(kind: str, source: object) -> Part:
    """The one form that a part with media has here."""
    return {"type": kind, kind: source}


def read_messages(given: object, folder: Path, limits: Limits) -> list[Message]:
    """Each source becomes a `MediaFile`, or the name of a folder of frames. A path is relative to `folder`."""
    if not isinstance(given, list) or not given:
        raise ValueError("A chat needs 'messages', a list of one or more.")
    try:
        return [_read_message(message, folder, limits) for message in given]
    except (AttributeError, TypeError) as error:  # JSON may hold any type anywhere
        raise ValueError(f"A message is malformed: {error}") from error


def map_media(messages: list[Message], change: Callable[[str, Any], Part]) -> list[Message]:
    """Copies, in which `change` has made a new part of each kind and source."""
    changed = []
    for message in messages:
        if _has_parts(message):
            parts = [
                part if _is_text(part) else change(part["type"], part[part["type"]]) for part in message["content"]
            ]
            message = message | {"content": parts}
        changed.append(message)
    return changed


def list_media(messages: list[Message]) -> list[MediaItem]:
    parts = [part for message in messages if _has_parts(message) for part in message["content"]]
    return [MediaItem(part["type"], part[part["type"]]) for part in parts if not _is_text(part)]


def decode_media(messages: list[Message], decoder: MediaDecoder) -> list[Message]:
    items = list_media(messages)
    with explaining_format(items[0]) if len(items) == 1 else nullcontext():
        decoded = iter(decoder.decode(items))
    return map_media(messages, lambda kind, _: media_part(kind, next(decoded)))


def _has_parts(message: Message) -> bool:
    return message["role"] != "tool" and isinstance(message.get("content"), list)


def _is_text(part: Part) -> bool:
    return bool(part["type"] == "text")


def _read_message(given: Message, folder: Path, limits: Limits) -> Message:
    message = read_chat([given], MEDIA_OPTIONS).messages[0]
    check_content(message)
    if _has_parts(message):
        message["content"] = [_read_part(part, folder, limits) for part in given["content"]]
    return message


def _read_part(given: Part, folder: Path, limits: Limits) -> Part:
    chat = read_chat([{"role": "user", "content": [given]}], MEDIA_OPTIONS)
    part: Part = chat.messages[0]["content"][0]
    if _is_text(part):
        return part
    source = next(iter(chat.sources(part["type"])), None)
    if not isinstance(source, str):
        raise ValueError(f"Each {part['type']} must be one file, named by a path or a URL.")
    if not URL.match(source):
        source = str(folder / Path(source).expanduser())
    is_frames = part["type"] == "video" and os.path.isdir(source)  # noqa: PTH112 (pathlib raises on a long data URL)
    return media_part(part["type"], source if is_frames else MediaFile(source, limits))
