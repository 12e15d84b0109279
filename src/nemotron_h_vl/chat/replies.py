"""Split what the model wrote into reasoning, answer and tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from nemotron_h_vl.prompts.messages import Message

THINKING_PROMPT_END = "<think>\n"
THINKING_END = "</think>"
TOOL_CALLS_START = "<TOOLCALL>"
TOOL_CALLS_END = "</TOOLCALL>"
TOOL_CALLS_PATTERN = re.compile(rf"{TOOL_CALLS_START}\s*")

ToolCall: TypeAlias = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None  # None if reasoning was off
    tool_calls: list[ToolCall]
    finished: bool  # whether the model ended its turn; if not, a limit or a stop string did
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that the last turn's cache covered

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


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
    except json.JSONDecodeError:
        return None
    entries = value if isinstance(value, list) else [value]
    is_closed = text[json_end:].lstrip().startswith(TOOL_CALLS_END)
    if not is_closed or not all(_is_call(entry) for entry in entries):
        return None
    calls = []
    for entry in entries:
        function = {"name": entry["name"], "arguments": entry.get("arguments", {})}
        calls.append({"type": "function", "function": function})
    return calls, text.index(TOOL_CALLS_END, json_end) + len(TOOL_CALLS_END)


def _is_call(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)
