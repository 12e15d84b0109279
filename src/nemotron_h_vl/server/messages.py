"""A request's messages -> those of a `Conversation`."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from nemotron_h_vl.prompts.messages import Message, Part, text_part
from nemotron_h_vl.server.requests import ChatMessage, ChatRequest, ContentPart, ImagePart, TextPart, ToolCall

SYSTEM_ROLES = ("system", "developer")
KINDS = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}

FindSource: TypeAlias = Callable[[str, str], object]  # from a kind and a URL


def read_messages(given: Sequence[ChatMessage], find_source: FindSource) -> list[Message]:
    ordered = _with_results_in_order(_with_one_system_message(given))
    return [_read_message(message, find_source) for message in ordered]


def media_options(request: ChatRequest, low_detail: tuple[str, int]) -> dict[str, Any]:
    """Options of the processor. OpenAI's low detail is an option and its value, which holds for all images alike."""
    options = request.mm_processor_kwargs.model_dump(exclude_none=True)
    parts = [part for message in request.messages for part in message.content]
    is_low = [part.link.detail == "low" for part in parts if isinstance(part, ImagePart)]
    if not any(is_low):
        return options
    name, value = low_detail
    if not all(is_low) or options.get(name, value) != value:
        raise ValueError(f"detail 'low' sets {name} to {value} for the whole request. Give it to all images or none.")
    return options | {name: value}


def _with_one_system_message(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """A template may show only one, and only if it comes first. Agents send several."""
    content: list[ContentPart] = []
    others = []
    for message in messages:
        if message.role not in SYSTEM_ROLES:
            others.append(message)
        elif content:
            content += [TextPart(type="text", text="\n\n"), *message.content]
        else:
            content += message.content
    return [ChatMessage(role="system", content=content), *others] if content or not others else others


def _with_results_in_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The prompt has no ids, so only its place says which call a result answers."""
    ordered: list[ChatMessage] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool" and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls) if call.id}
            run.sort(key=lambda result: places.get(result.tool_call_id or "", len(places)))
        ordered += run
    return ordered


def _read_message(given: ChatMessage, find_source: FindSource) -> Message:
    parts = [_read_part(part, find_source) for part in given.content]
    message: Message = {"role": given.role, "content": parts}
    is_text = all(part["type"] == "text" for part in parts)
    if is_text and (len(parts) <= 1 or given.role in ("assistant", "tool")):  # every template takes a string
        message["content"] = "".join(part["text"] for part in parts)
    if given.reasoning or given.reasoning_content:
        message["reasoning_content"] = given.reasoning or given.reasoning_content
    if given.tool_calls:
        message["tool_calls"] = [_read_call(call) for call in given.tool_calls]
    return message


def _read_part(part: ContentPart, find_source: FindSource) -> Part:
    if isinstance(part, TextPart):
        return text_part(part.text)
    kind = KINDS[part.type]
    return {"type": kind, kind: find_source(kind, part.link.url)}


def _read_call(call: ToolCall) -> dict[str, Any]:
    """Templates take the arguments as an object. Any that the model wrote wrongly go back as it wrote them."""
    arguments: object = call.function.arguments
    try:
        decoded = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        decoded = None
    if isinstance(decoded, dict):
        arguments = decoded
    return {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
