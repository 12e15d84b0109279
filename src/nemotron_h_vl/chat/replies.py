"""Split what the model wrote into reasoning, answer and tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

THINKING_PROMPT_END, THINKING_END = "<think>\n", "</think>"
TOOL_CALLS_START, TOOL_CALLS_END = "<TOOLCALL>", "</TOOLCALL>"
TOOL_CALLS_PATTERN = re.compile(rf"{TOOL_CALLS_START}\s*")


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None  # None if reasoning was off
    tool_calls: list[dict[str, Any]]  # each {"type": "function", "function": {"name": ..., "arguments": ...}}
    finished: bool  # whether the model ended its turn; if not, a limit or a stop string did
    prompt_tokens: int
    reused_tokens: int  # those of the prompt that the last turn's cache covered

    def as_message(self) -> dict[str, Any]:
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.answer} | {name: value for name, value in extras.items() if value}


def split_reasoning(text: str, thinking: bool) -> tuple[str | None, str]:
    """With reasoning on, the prompt has opened `<think>`. Reasoning that was cut off leaves no answer."""
    if not thinking:
        return None, text
    reasoning, _, answer = text.partition(THINKING_END)
    return reasoning.strip(), answer


def split_tool_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """A block that is not a well-formed list of calls stays in the text."""
    answer, calls, position = "", [], 0
    for opening in TOOL_CALLS_PATTERN.finditer(text):
        if opening.start() < position:  # inside an argument
            continue
        try:
            # By the JSON's own end, since an argument may hold the closing tag.
            listed, end = json.JSONDecoder().raw_decode(text, opening.end())
        except json.JSONDecodeError:
            continue
        listed = listed if isinstance(listed, list) else [listed]
        if text[end:].lstrip().startswith(TOOL_CALLS_END) and all(map(_is_call, listed)):
            functions = ({"name": call["name"], "arguments": call.get("arguments", {})} for call in listed)
            calls += [{"type": "function", "function": function} for function in functions]
            answer += text[position : opening.start()]
            position = text.index(TOOL_CALLS_END, end) + len(TOOL_CALLS_END)
    return (answer + text[position:]).strip(), calls


def _is_call(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)
