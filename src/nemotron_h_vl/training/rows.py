"""A row of a data set -> checked messages that hold the row's media."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nemotron_h_vl.media.images import each_image
from nemotron_h_vl.prompts.chat_templates import Tool
from nemotron_h_vl.prompts.messages import OTHER_RATE_KEYS, Message, Part, content_parts, copy_message, source_keys
from nemotron_h_vl.sound.sources import each_sound

# `messages`, and optionally `tools`, `id`, and media in `image`, `images`, `video`, `videos`, `audio` or `audios`.
# `sampling_rate`, `sample_rate` or `sr` is for its arrays of sound that state none.
Row: TypeAlias = Mapping[str, Any]


def read_row(row: Row) -> tuple[list[Message], Sequence[Tool] | None]:
    """The messages and the tools. An error's message goes on from the row's name."""
    if not row.get("messages"):
        raise ValueError("it has no messages. With Trainer, set remove_unused_columns=False.")
    messages = _messages_with_media(row)
    answers = [message for message in messages if message["role"] == "assistant"]
    if not answers or not all(_says_something(answer) for answer in answers):
        raise ValueError("it has no answer, or an empty one. The model learns from the assistant's messages.")
    tools = row.get("tools")
    if _holds_null(tools or []) or _holds_null(_call_arguments(answers)):
        raise ValueError(
            "its tools or a call's arguments hold a null, as a Dataset adds for the keys of other rows. Give each "
            "as a JSON string."
        )
    if isinstance(tools, str):
        tools = json.loads(tools)
    return messages, tools


def name_row(row: object, index: int) -> str:
    """A collator is not told where in the data set a row is."""
    if isinstance(row, Mapping) and row.get("id") is not None:
        return f"The row {row['id']}"
    return f"Row {index} of the batch, {row!r:.300},"


def _messages_with_media(row: Row) -> list[Message]:
    messages = [copy_message(message) for message in row["messages"]]
    prompts = [message for message in messages if message["role"] in ("system", "user")]
    for message in prompts:  # the row's own parts must not be filled in
        message["content"] = [dict(part) if isinstance(part, Mapping) else part for part in content_parts(message)]

    videos = list(row.get("videos") or ())
    if row.get("video") is not None:
        videos.insert(0, row["video"])
    images = list(each_image([row.get("image"), row.get("images")]))
    _fill_parts(prompts, "audio", list(each_sound([row.get("audio"), row.get("audios")])))
    _fill_parts(prompts, "video", videos)
    _fill_parts(prompts, "image", images)
    rates = [row[key] for key in ("sampling_rate", *OTHER_RATE_KEYS) if row.get(key) is not None]
    if rates:
        _fill_rate(prompts, rates[0])
    return messages


def _fill_rate(prompts: list[Message], rate: object) -> None:
    for message in prompts:
        for part in message["content"]:
            if isinstance(part, dict) and part.get("type") == "audio" and part.get("sampling_rate") is None:
                part["sampling_rate"] = rate


def _fill_parts(prompts: list[Message], kind: str, sources: Sequence[object]) -> None:
    """As in TRL, a column of media fills the parts that have no source, or else opens the first user message."""
    empty_parts = _parts_without_source(prompts, kind)
    user_messages = [message for message in prompts if message["role"] == "user"]
    if user_messages and not empty_parts:
        empty_parts = [{"type": kind} for _ in sources]
        user_messages[0]["content"] = empty_parts + user_messages[0]["content"]
    if len(empty_parts) != len(sources):
        raise ValueError(
            f"its messages have {len(empty_parts)} {kind} part(s) to fill, and its columns {len(sources)}."
        )
    for part, source in zip(empty_parts, sources, strict=True):
        part[kind] = source


def _parts_without_source(messages: list[Message], kind: str) -> list[Part]:
    found = []
    for message in messages:
        for part in message["content"]:
            if isinstance(part, dict) and part.get("type") == kind and not source_keys(part, kind):
                found.append(part)
    return found


def _says_something(answer: Message) -> bool:
    texts = [part["text"] for part in content_parts(answer) if isinstance(part, Mapping) and part.get("text")]
    after_reasoning = "".join(texts).rpartition("</think>")[2]
    return bool(answer.get("tool_calls") or after_reasoning.strip())


def _call_arguments(answers: list[Message]) -> list[object]:
    arguments: list[object] = []
    for answer in answers:
        for call in answer.get("tool_calls") or ():
            function = call.get("function") or call
            arguments.append(function.get("arguments") or {})
    return arguments


def _holds_null(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_null(item) for item in value.values())
    if isinstance(value, list):
        return any(_holds_null(item) for item in value)
    return value is None
