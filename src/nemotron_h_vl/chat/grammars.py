"""JSON schemas and tools -> the grammar of an answer, in the Lark dialect of llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nemotron_h_vl.chat.replies import TOOL_CALLS_END, TOOL_CALLS_START, ToolCall, split_tool_calls

Schema: TypeAlias = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}
# Without one of these, a schema allows some JSON that its writer did not mean, since unknown keys count for nothing.
TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
ANNOTATIONS = {"$schema", "title", "description"}
# As json.dumps writes it. Where white space is free, a model can write it until the limit.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonCalls:
    """Tool calls as Nano 2 VL writes them: one list of JSON objects, between two tags."""

    start = TOOL_CALLS_START

    def __init__(self, functions: Sequence[Schema]) -> None:
        self.functions = functions

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        return split_tool_calls(text)

    def answer_rules(self, schema: Schema | None, must_call: bool, several_calls: bool) -> str:
        return answer_rules(schema, self.functions, must_call, several_calls)


def read_response_format(given: object) -> Schema | None:
    """The schema, from itself, a pydantic model or one of OpenAI's three forms. None for free text."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if given is None or given == {"type": "text"}:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"response_format is a JSON schema as a dict, or a pydantic model, not {given!r:.100}.")
    if given == {"type": "json_object"}:
        return ANY_OBJECT
    if given.get("type") != "json_schema":
        return _checked(given)
    wrapped = given.get("json_schema")
    if not isinstance(wrapped, Mapping) or not isinstance(wrapped.get("schema"), Mapping):
        raise ValueError('A response_format of type json_schema needs {"json_schema": {"schema": {...}}}.')
    return _checked(wrapped["schema"])


def _checked(schema: Schema) -> Schema:
    """People write an example of the answer in place of its schema."""
    if schema.keys() - ANNOTATIONS and TYPING_KEYWORDS.isdisjoint(schema):
        raise ValueError(
            f'The schema has no "type", only the keys {list(schema)!r:.100}. Write a JSON schema, such as '
            '{"type": "object", "properties": {"colour": {"type": "string"}}, "required": ["colour"]}.'
        )
    return schema


def answer_rules(schema: Schema | None, functions: Sequence[Schema], must_call: bool, several_calls: bool) -> str:
    """Rules that define `answer`: tool calls, or unless one must be made, the schema's JSON or else any text."""
    if not functions:
        return f"answer: {json_rule(schema or {})}"
    opening = json.dumps(TOOL_CALLS_START)
    rules = _call_rules(functions, several_calls)
    if must_call:
        rules += [f"answer: {opening} calls"]
    elif schema is not None:
        rules += [f"answer: {opening} calls | value", f"value: {json_rule(schema)}"]
    else:
        rules += ["answer: TEXT | opening calls", f"opening[lazy]: TEXT {opening}", r"TEXT: /(.|\n)*/"]
    return "\n".join(rules)


def _call_rules(functions: Sequence[Schema], several_calls: bool) -> list[str]:
    """As the template writes calls. Each schema is a document of its own, so that its references hold."""
    more = '(", " call)*' if several_calls else ""
    rules = [f'calls: "[" call {more} "]" {json.dumps(TOOL_CALLS_END)}']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        rules.append(f'call_{index}: {json.dumps(head)} arguments_{index} "}}"')
        arguments = {**ANY_OBJECT, **(function.get("parameters") or NO_ARGUMENTS)}
        rules.append(f"arguments_{index}: {json_rule(arguments)}")
    return rules


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT})
