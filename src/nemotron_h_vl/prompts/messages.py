"""Chat messages, in transformers' form or OpenAI's -> what the template reads, and the media that they hold."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

MEDIA_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
SOURCE_KEYS = {*MEDIA_KINDS, "url", "path", "base64"}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    images: list[Any]
    videos: list[Any]


def is_batch(conversation: Any) -> bool:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError("A conversation is a list of one or more messages, each with a role and content.")
    return isinstance(conversation[0], list | tuple) or hasattr(conversation[0], "messages")


def read_chat(conversation: Any, call_options: Collection[str]) -> Chat:
    """Copies the messages. Media are listed in the order of the template, which puts the system message first."""
    chat = Chat([copy_message(message) for message in getattr(conversation, "messages", conversation)], [], [])
    for message in sorted(chat.messages, key=lambda message: message["role"] != "system"):
        content, role = message.get("content"), message["role"]
        if role == "tool" and not (isinstance(content, list | tuple) and any(map(_holds_media, content))):
            continue  # any other result is data
        if not isinstance(content, str | list | tuple | None):
            raise TypeError(f"The content of a message is a string or a list of parts, not {type(content).__name__}.")
        if isinstance(content, list | tuple):
            message["content"] = [_read_part(part, role, chat, call_options) for part in content]
    return chat


def copy_message(message: Any) -> dict[str, Any]:
    message = message.model_dump() if hasattr(message, "model_dump") else message  # from OpenAI's client
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError(f"A message is a dict with a role and content, not {message!r:.100}.")
    return {**message, "role": "system" if message["role"] == "developer" else message["role"]}


def _media_kind(part: Any) -> str | None:
    return MEDIA_KINDS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _holds_media(part: Any) -> bool:
    return _media_kind(part) is not None and (part["type"] in part or "base64" in part)


def _read_part(part: Any, role: str, chat: Chat, call_options: Collection[str]) -> dict[str, Any]:
    """A text part as it is; a media part without its source, which goes to `chat`."""
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return dict(part)
    if (kind := _media_kind(part)) is None:
        raise ValueError(
            f"A part of a message is {{'type': 'text', 'text': ...}} or has one of the types "
            f"{', '.join(MEDIA_KINDS)}; not {part!r:.100}."
        )
    if role not in ("system", "user"):
        raise ValueError(f"The model takes no {kind} in a message of the role {role!r}. Put it in a user message.")
    given = {key: value for key, value in part.items() if value is not None}  # a dataset fills in None
    if misplaced := sorted(given.keys() & call_options):
        raise ValueError(f"{', '.join(misplaced)} is an option of the call, not of one {kind} in a message.")
    sources = [given[key] for key in (kind, f"{kind}_url", "url", "path") if key in given]
    if "base64" in given:
        sources.append(given["base64"] if given["base64"].startswith("data:") else f"data:;base64,{given['base64']}")
    if len(sources) > 1:
        raise ValueError(f"A part holds one {kind}, but this one has {len(sources)}: {', '.join(sorted(given))}.")
    for source in sources:
        if isinstance(source, Mapping) and source.get("detail") == "low":
            warnings.warn("detail='low' has no effect. Pass max_num_tiles=1 for fewer tokens.", stacklevel=2)
        if isinstance(source, Mapping):  # OpenAI's {"url": ...}, or a dataset's {"bytes": ..., "path": ...}
            source = source.get("url") or source.get("bytes") or source.get("path")
        (chat.images if kind == "image" else chat.videos).append(source)
    return {"type": kind}
