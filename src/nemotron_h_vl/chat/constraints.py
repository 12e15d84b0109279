"""What a reply must keep to, as logits processors for one row or a batch."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from transformers import LogitsProcessor, PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import get_json_schema

from nemotron_h_vl.chat.grammars import JsonCalls, Schema, read_response_format
from nemotron_h_vl.chat.replies import (
    Reply,
    ToolCall,
    partition_at_first,
    split_reasoning,
)
from nemotron_h_vl.chat.thinking_budget import ThinkingBudget
from nemotron_h_vl.chat.xml_calls import XmlCalls
from nemotron_h_vl.prompts.chat_templates import Tool

TOOL_CHOICES = ("auto", "none", "required")


class Constraints:
    """Checks its arguments at once, and serves any number of calls of `generate`. `stop_ids` end the model's turn."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Sequence[int],
        *,
        response_format: object = None,
        thinking_budget: int | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        stop: str | Sequence[str] = (),
        tool_call_format: str = "json",
    ) -> None:
        if thinking_budget is not None and (type(thinking_budget) is not int or thinking_budget < 0):
            raise ValueError(f"thinking_budget is a number of tokens, 0 or more, not {thinking_budget!r}.")
        self.stop = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop is a string or a list of strings, none of them empty; not {stop!r:.100}.")
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.thinking_budget = thinking_budget
        self.schema = read_response_format(response_format)
        self.may_call = tool_choice != "none" and (self.schema is None or bool(tools))

        functions = _choose_functions(tools or (), tool_choice)
        self.calls: JsonCalls | XmlCalls = JsonCalls(functions)
        if tool_call_format == "xml":
            self.calls = XmlCalls(functions, tokenizer.get_added_vocab())
        must_call = tool_choice not in ("auto", "none")
        several_calls = parallel_tool_calls and isinstance(tool_choice, str)
        checks_calls = any(function.get("strict") or not several_calls for function in functions)
        self.grammar = None
        if self.schema is not None or must_call or checks_calls:
            if find_spec("llguidance") is None:
                raise ValueError("A schema, or a rule for tool calls, needs llguidance: pip install llguidance")
            from nemotron_h_vl.chat.grammar_constraint import Grammar

            self.grammar = Grammar(self.calls.answer_rules(self.schema, must_call, several_calls), tokenizer, stop_ids)

    def logits_processors(self, prompt_length: int, thinking: Sequence[bool]) -> list[LogitsProcessor]:
        """For one call of `generate`, on prompts that are padded on the left. `thinking` has an entry for each."""
        processors: list[LogitsProcessor] = []
        if self.thinking_budget is not None:
            processors.append(ThinkingBudget(self.tokenizer, self.thinking_budget, prompt_length, thinking))
        if self.grammar is not None:
            from nemotron_h_vl.chat.grammar_constraint import GrammarConstraint

            processors.append(GrammarConstraint(self.grammar, prompt_length, thinking))
        return processors

    def read_reply(self, tokens: Sequence[int], thinking: bool, prompt_tokens: int, reused_tokens: int = 0) -> Reply:
        """From a row's new tokens. What follows the end of the turn is padding."""
        length = next((index for index, token in enumerate(tokens) if token in self.stop_ids), len(tokens))
        has_end_of_turn = length < len(tokens)
        reasoning, rest = split_reasoning(str(self.tokenizer.decode(list(tokens[:length]))), thinking)
        rest, stopped_by, _ = partition_at_first(rest.lstrip(), self.stop)
        finished = has_end_of_turn and not stopped_by
        answer, calls = self.split_tool_calls(rest)
        parsed = json.loads(answer) if self.schema is not None and finished and not calls else None
        counts = (prompt_tokens, reused_tokens, length + has_end_of_turn)
        return Reply(answer, reasoning, calls, finished, *counts, parsed, stopped_by or None)

    def split_tool_calls(self, text: str) -> tuple[str, list[ToolCall]]:
        """A tag inside one of the JSON's strings is text."""
        is_json = self.schema is not None and not text.lstrip().startswith(self.calls.start)
        if is_json or not self.may_call:
            return text.strip(), []
        return self.calls.split(text)


def _choose_functions(tools: Sequence[Tool], choice: str | Mapping[str, Any]) -> list[Schema]:
    """Those that the model may call."""
    functions = [_function_of(tool) for tool in tools]
    if choice in ("auto", "none"):
        return functions if choice == "auto" else []
    if choice != "required":
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping):
            forms = ", ".join(map(repr, TOOL_CHOICES))
            raise ValueError(f"tool_choice is {forms} or {{'function': {{'name': NAME}}}}, not {choice!r:.100}.")
        functions = [each for each in functions if each.get("name") == function.get("name")]
    if not functions:
        raise ValueError(f"tool_choice is {choice!r:.100}, but there is no such tool. Add it to tools.")
    return functions


def _function_of(tool: Tool) -> Schema:
    described = tool if isinstance(tool, Mapping) else get_json_schema(tool)
    function = described.get("function") or described
    has_name = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    if not has_name or not isinstance(function.get("parameters") or {}, Mapping):
        form = '{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}'
        raise ValueError(f"A tool is {form}, not {described!r:.100}.")
    return function
