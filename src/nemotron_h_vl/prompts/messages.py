"""Chat messages, in transformers' form or OpenAI's -> what the template reads, and the media that they hold."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from nemotron_h_vl.media.images import Images
from nemotron_h_vl.media.videos import Videos
from nemotron_h_vl.prompts.tool_results import embedded_media

# For each kind of media, the types that its part may have. Each is also a key that may hold the source.
PART_TYPES = {
    "image": ("image", "image_url"),
    "video": ("video", "video_url"),
    "audio": ("audio", "audio_url", "input_audio"),
}
OTHER_SOURCE_KEYS = ("url", "path", "base64")
CLIP_KEYS = ("video_start", "video_end", "audio_start", "audio_end")  # as lmms-eval and Qwen's tools ask for a stretch
OTHER_RATE_KEYS = ("sample_rate", "sr")  # torchaudio's and librosa's names for sampling_rate

Message: TypeAlias = dict[str, Any]  # a role, content, and any other field that a template reads
Part: TypeAlias = dict[str, Any]  # an item of a message's content: a type, and text or the source of a medium


class OpenAIMessage(Protocol):
    """A reply as OpenAI's client returns it."""

    def model_dump(self) -> Message: ...


class PipelineChat(Protocol):
    """How transformers' pipelines wrap a conversation."""

    messages: list[Message]


GivenMessage: TypeAlias = Mapping[str, Any] | OpenAIMessage
GivenChat: TypeAlias = Sequence[GivenMessage] | PipelineChat


class Chat(NamedTuple):
    messages: list[Message]
    images: list[Images]
    videos: list[Videos]
    sounds: list[Any]

    def sources(self, kind: str) -> list[Any]:
        by_kind: dict[str, list[Any]] = {"image": self.images, "video": self.videos, "audio": self.sounds}
        return by_kind[kind]

    def kinds(self) -> set[str]:
        """The types of the parts in what the system and the user say, with a source or without."""
        prompts = [message for message in self.messages if message["role"] in ("system", "user")]
        return {part["type"] for message in prompts for part in content_parts(message)}


def no_encoder_error(kind: str) -> ValueError:
    types = ", ".join(PART_TYPES[kind])
    return ValueError(
        f"The model takes no {kind}: its checkpoint has no encoder for that. Leave it out, as a file and as a part "
        f"of the types {types}."
    )


def is_batch(conversation: object) -> bool:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError("A conversation is a list of one or more messages, each with a role and content.")
    return isinstance(conversation[0], list | tuple) or hasattr(conversation[0], "messages")


def read_chat(conversation: GivenChat, call_options: Collection[str]) -> Chat:
    """Copies the messages. Media are listed in the order of the template, which puts the system message first."""
    given = conversation.messages if hasattr(conversation, "messages") else conversation
    chat = Chat(messages=[copy_message(message) for message in given], images=[], videos=[], sounds=[])
    system_first = sorted(chat.messages, key=lambda message: message["role"] != "system")
    for message in system_first:
        role = message["role"]
        content = message.get("content")
        if role == "tool":
            _refuse_media(content)  # any other result is data
        elif isinstance(content, list | tuple):
            message["content"] = [_read_part(part, role, chat, call_options) for part in content]
        elif not isinstance(content, str | None):
            raise TypeError(f"The content of a message is a string or a list of parts, not {type(content).__name__}.")
    return chat


def copy_message(message: GivenMessage) -> Message:
    fields = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(fields, Mapping) or "role" not in fields:
        raise ValueError(f"A message is a dict with a role and content, not {fields!r:.100}.")
    copy = dict(fields)
    if copy["role"] == "developer":  # OpenAI's newer name
        copy["role"] = "system"
    return copy


def check_content(message: Mapping[str, Any]) -> None:
    """For a message from JSON. A template shows only its content, so anything meant to stand for that would be lost."""
    for kind, part_types in PART_TYPES.items():
        for key in (*part_types, f"{kind}s"):
            if message.get(key):
                raise ValueError(f"A message has the key {key!r}. Put each file into its content, as its own part.")
    if message.get("role") in ("system", "developer", "user", "tool") and message.get("content") is None:
        raise ValueError(f"A message of the role {message['role']!r} needs content.")


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def content_parts(message: Mapping[str, Any]) -> list[Part]:
    """The content as a list of parts, which are not checked. A string is one part."""
    content = message.get("content") or []
    return [text_part(content)] if isinstance(content, str) else list(content)


def prompt_text(chat: Chat) -> str:
    """All that the system and the user say."""
    texts = []
    for message in chat.messages:
        if message["role"] in ("system", "user"):
            texts += [part["text"] for part in content_parts(message) if part["type"] == "text"]
    return "".join(texts)


def source_keys(part: Mapping[str, Any], kind: str) -> list[str]:
    """The keys under which the part holds its source. A dataset fills in None for the others."""
    return [key for key in (*PART_TYPES[kind], *OTHER_SOURCE_KEYS) if part.get(key) is not None]


def _media_kind(part: object) -> str | None:
    for kind, types in PART_TYPES.items():
        if isinstance(part, Mapping) and part.get("type") in types:
            return kind
    return None


def _refuse_media(result: object) -> None:
    """Stricter than `source_keys`, because a tool's search result may well have the type "video" and a "url"."""
    parts = result if isinstance(result, list | tuple) else ()
    for part in parts:
        kind = _media_kind(part)
        if kind and part.get(part["type"]) is not None:
            raise _misplaced(kind, "tool")
    kind = embedded_media(result)
    if kind:
        raise _misplaced(kind, "tool")


def _misplaced(kind: str, role: str) -> ValueError:
    way_out = "Leave it out" if kind == "audio" else "Put it in a user message"
    return ValueError(f"The model takes no {kind} in a message of the role {role!r}. {way_out}.")


def _read_part(part: Any, role: str, chat: Chat, call_options: Collection[str]) -> Part:
    """A text part as it is; a media part without its source, which goes to `chat`."""
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return dict(part)
    kind = _media_kind(part)
    if kind is None:
        types = ", ".join(name for names in PART_TYPES.values() for name in names)
        raise ValueError(
            f"A part of a message is {{'type': 'text', 'text': ...}} or has one of the types {types}; "
            f"not {part!r:.100}."
        )
    if role not in ("system", "user"):
        raise _misplaced(kind, role)
    given = sorted(key for key, value in part.items() if value is not None)
    misplaced = [key for key in given if key in call_options and key != "sampling_rate"]
    if misplaced:
        raise ValueError(f"{', '.join(misplaced)} is an option of the call, not of one {kind} in a message.")
    clip_keys = [key for key in given if key in CLIP_KEYS]
    if clip_keys:
        raise ValueError(f"{', '.join(clip_keys)} is not supported: the model gets the whole {kind}. Cut it first.")
    keys = source_keys(part, kind)
    if len(keys) > 1:
        raise ValueError(f"A part holds one {kind}, but this one has {len(keys)}: {', '.join(given)}.")
    if keys:
        read = _read_sound if kind == "audio" else _read_source
        chat.sources(kind).append(read(part, keys[0]))
    return {"type": kind}


def _read_sound(part: Part, key: str) -> Any:
    source = part[key]
    for other_name in OTHER_RATE_KEYS:
        if part.get(other_name) is not None:
            raise ValueError(f"The rate of a sound in a message is sampling_rate, not {other_name}.")
    if key == "input_audio":  # OpenAI's {"data": ..., "format": ...}
        data = source.get("data") if isinstance(source, Mapping) else None
        if not isinstance(data, str):
            raise ValueError("input_audio is {'data': ..., 'format': ...}, with the file in base64.")
        return _read_source({"base64": data}, "base64")
    if isinstance(source, Mapping) and (source.get("array") is not None or not _read_source(part, key)):
        return source  # it names no file, so it has to be a data set's samples with their rate
    source = _read_source(part, key)
    return source if part.get("sampling_rate") is None else {"array": source, "sampling_rate": part["sampling_rate"]}


def _read_source(part: Part, key: str) -> Any:
    source = part[key]
    if key == "base64" and not source.startswith("data:"):
        return f"data:;base64,{source}"
    if not isinstance(source, Mapping):
        return source
    # OpenAI's {"url": ..., "detail": ...}, or a dataset's {"bytes": ..., "path": ...}.
    if source.get("detail") == "low":
        warnings.warn(
            "detail='low' has no effect. Lower max_num_tiles or max_num_patches.",
            stacklevel=2,
        )
    return source.get("url") or source.get("bytes") or source.get("path")
