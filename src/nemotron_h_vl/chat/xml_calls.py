"""Tool calls as Omni writes them: `<tool_call>`, `<function=NAME>`, and a `<parameter=KEY>` for each argument."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nemotron_h_vl.chat.grammars import Schema, json_rule
from nemotron_h_vl.chat.replies import ToolCall

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
VALUE_END = "\n</parameter>\n"
OPENING = re.compile(rf"{CALL_START}\s*<function=([^>\n]+)>\s*")
# A value ends at the closing tag that the next parameter, or the function's end, follows.
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL)
CLOSING = re.compile(rf"</function>\s*{CALL_END}")

PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as a template writes them in earlier calls
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
DEFINITIONS = ("$defs", "definitions")
RULES_FOR_STRINGS = ("pattern", "format", "minLength", "maxLength")
MAX_DEPTH = 16  # of references, which may go round in a circle


class XmlCalls:
    """A value is bare text, so only the function's schema says whether 42 is a number or a string.

    `special_tokens` has the ids of the tags that are tokens of their own, which a grammar does not take for text.
    """

    start = CALL_START

    def __init__(self, functions: Sequence[Schema], special_tokens: Mapping[str, int]) -> None:
        self.functions = functions
        self.special_tokens = special_tokens

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        """A call that is not well formed stays in the text."""
        answer = ""
        calls: list[ToolCall] = []
        position = 0
        for opening in OPENING.finditer(text):
            if opening.start() < position:  # inside an argument
                continue
            written = {}
            end = opening.end()
            while parameter := PARAMETER.match(text, end):
                written[parameter[1]] = parameter[2]
                end = parameter.end()
            closing = CLOSING.match(text, end)
            if closing is not None:
                calls.append(self._make_call(opening[1], written))
                answer += text[position : opening.start()]
                position = closing.end()
        return (answer + text[position:]).strip(), calls

    def answer_rules(self, schema: Schema | None, must_call: bool, several_calls: bool) -> str:
        """As `grammars.answer_rules`."""
        if not self.functions:
            return f"answer: {json_rule(schema or {})}"
        opening = self._tag(CALL_START)
        more = f'("\\n" {opening} call)*' if several_calls else ""
        names = " | ".join(f"function_{index}" for index in range(len(self.functions)))
        rules = [f"calls: call {more}", f'call: "\\n" ({names}) "</function>\\n" {self._tag(CALL_END)}']
        rules += [f"text_value[lazy]: TEXT {json.dumps(VALUE_END)}", r"TEXT: /(.|\n)*/"]
        rules += [_function_rule(f"function_{index}", function) for index, function in enumerate(self.functions)]
        if must_call:
            rules += [f"answer: {opening} calls"]
        elif schema is not None:
            rules += [f"answer: {opening} calls | value", f"value: {json_rule(schema)}"]
        elif CALL_START in self.special_tokens:
            rules += [f"answer: PROSE? ({opening} calls)?", rf"PROSE: /(.|\n)+/ & ~/(.|\n)*{CALL_START}(.|\n)*/"]
        else:
            rules += ["answer: TEXT | opening calls", f"opening[lazy]: TEXT {opening}"]
        return "\n".join(rules)

    def _tag(self, tag: str) -> str:
        return f"<[{self.special_tokens[tag]}]>" if tag in self.special_tokens else json.dumps(tag)

    def _make_call(self, name: str, written: Mapping[str, str]) -> ToolCall:
        """An argument that no schema describes stays text."""
        function = next((each for each in self.functions if each.get("name") == name), {})
        root = function.get("parameters") or {}
        arguments: dict[str, object] = dict(written)
        for key, schema in (root.get("properties") or {}).items():
            if key in written:
                arguments[key] = _read_value(written[key], _types_of(schema, root))
        return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _read_value(text: str, types: Collection[str]) -> object:
    """No `types` allow any. A value that is no JSON is kept as it was written."""
    try:
        value = PYTHON_WORDS[text.strip()] if text.strip() in PYTHON_WORDS else json.loads(text)
    except (ValueError, RecursionError):
        return text
    if "string" not in types:
        return value
    found = _type_name(value)
    is_allowed = found in types or (found == "integer" and "number" in types)
    return value if is_allowed and found != "string" else text


def _type_name(value: object) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _alternatives(schema: object, root: Schema, depth: int = 0) -> list[Schema]:
    """The schemas of which a value has to fit one, with references followed."""
    if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
        return [{}]
    if isinstance(schema.get("$ref"), str):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return _alternatives(target, root, depth + 1)
    choices = schema.get("anyOf") or schema.get("oneOf")
    if not choices:
        return [schema]
    return [each for choice in choices for each in _alternatives(choice, root, depth + 1)]


def _listed_values(schema: Schema) -> list[object] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types_of(schema: object, root: Schema) -> set[str]:
    types: set[str] = set()
    for choice in _alternatives(schema, root):
        stated = choice.get("type") or [_type_name(value) for value in _listed_values(choice) or ()]
        types.update([stated] if isinstance(stated, str) else stated)
    return types


def _function_rule(rule: str, function: Schema) -> str:
    """The parameters come in the schema's order."""
    root = function.get("parameters") or {}
    pieces = [json.dumps(f"<function={function['name']}>\n")]
    for key, schema in (root.get("properties") or {}).items():
        opening = json.dumps(f"<parameter={key}>\n")
        values = [rule for choice in _alternatives(schema, root) for rule in _value_rules(key, choice, root)]
        pieces.append(f"({opening} ({' | '.join(values)})){'' if key in root.get('required', ()) else '?'}")
    return f"{rule}: {' '.join(pieces)}"


def _value_rules(key: str, schema: Schema, root: Schema) -> list[str]:
    """Each ends with the closing tag."""
    listed = _listed_values(schema)
    if listed is not None:
        return [json.dumps((value if isinstance(value, str) else json.dumps(value)) + VALUE_END) for value in listed]
    types = _types_of(schema, root)
    if "string" in types or not schema:
        unenforced = [name for name in RULES_FOR_STRINGS if name in schema]
        if unenforced:
            raise ValueError(
                f"The {unenforced[0]} of the parameter {key} cannot be enforced, because this model writes a string "
                "without JSON's quotes. Leave it out, or leave the call free: no strict, and tool_choice='auto'."
            )
        return ["text_value"]
    definitions = {name: root[name] for name in DEFINITIONS if name in root}
    rules = [f"{json_rule({**schema, **definitions})} {json.dumps(VALUE_END)}"]
    if "boolean" in types:
        rules += [json.dumps(word + VALUE_END) for word in ("True", "False")]
    return rules
