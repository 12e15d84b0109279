"""Split what the model wrote into reasoning, answer and tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nemotron_h_vl.prompts.messages import Message

THINKING_PROMPT_END = "<think>\n"
THINKING_END = "</think>"
TOOL_CALLS_START = "<TOOLCALL>"
TOOL_CALLS_END = "</TOOLCALL>"
TOOL_CALLS_PATTERN = re.compile(rf"{TOOL_CALLS_START}\s*")

ToolCall: TypeAlias = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": {...}}}


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None  # None if reasoning was off
    tool_calls: list[ToolCall]
    finished: bool  # whether the model ended its turn; if not, a limit or a stop string did
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that the last turn's cache covered
    completion_tokens: int = 0  # with the reasoning, and the token that ended the turn
    parsed: Any = None  # with a `response_format`, the value of an answer that was finished
    stopped_by: str | None = None  # the string of `stop` that ended the answer

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


def begun_tag(text: str, tag: str) -> str:
    """The longest start of `tag`, short of the whole, that `text` ends with."""
    starts = (tag[:length] for length in range(min(len(tag) - 1, len(text)), 0, -1))
    return next((start for start in starts if text.endswith(start)), "")


def partition_at_first(text: str, tags: Sequence[str]) -> tuple[str, str, str]:
    """As `str.partition`, at whichever tag starts first."""
    found = [tag for tag in tags if tag in text]
    if not found:
        return text, "", ""
    return text.partition(min(found, key=text.index))


def split_reasoning(text: str, thinking: bool) -> tuple[str | None, str]:
    """With reasoning on, the prompt has opened `<think>`. Reasoning that was cut off leaves no answer."""
    if not thinking:
        return None, text
    reasoning, _, answer = text.partition(THINKING_END)
    return reasoning.strip(), answer


def split_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """A block that is not a well-formed list of calls stays in the text."""
    answer = ""
    calls: list[ToolCall] = []
    position = 0
    for opening in TOOL_CALLS_PATTERN.finditer(text):
        if opening.start() < position:  # inside an argument
            continue
        block = _read_block(text, opening.end())
        if block is None:
            continue
        block_calls, block_end = block
        calls += block_calls
        answer += text[position : opening.start()]
        position = block_end
    answer += text[position:]
    return answer.strip(), calls


def _read_block(text: str, start: int) -> tuple[list[ToolCall], int] | None:
    """The calls whose JSON begins at `start`, and the index after their closing tag. None if they are malformed."""
    try:
        # By the JSON's own end, since an argument may hold the closing tag.
        value, json_end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    entries = value if isinstance(value, list) else [value]
    is_closed = text[json_end:].lstrip().startswith(TOOL_CALLS_END)
    if not is_closed or not all(_is_call(entry) for entry in entries):
        return None
    calls = []
    for entry in entries:
        arguments = _read_arguments(entry.get("arguments") or entry.get("parameters"))
        calls.append({"type": "function", "function": {"name": entry["name"], "arguments": arguments}})
    return calls, text.index(TOOL_CALLS_END, json_end) + len(TOOL_CALLS_END)


def _read_arguments(written: object) -> object:
    """The prompt shows them as a string, so the model may write an object or its JSON. Anything else is kept."""
    if not isinstance(written, str):
        return written or {}
    try:
        decoded = json.loads(written.strip() or "{}")
    except (ValueError, RecursionError):
        return written
    return decoded if isinstance(decoded, dict) else written


def _is_call(value: object) -> bool:
    """Arguments under an unknown key would be lost, and the tool would run without them."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return False
    return bool(value.keys() & {"arguments", "parameters"}) or value.keys() <= {"name", "id", "type"}
