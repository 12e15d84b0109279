"""Read a JSONL file as editors and shells save it: in any UTF, with a BOM, CRLF or blank lines."""

import json
from pathlib import Path

from nemotron_h_vl.client.openai import JsonObject


def read_objects(path: Path) -> dict[int, JsonObject]:
    """By line number."""
    lines = decode_text(path.read_bytes(), str(path)).split("\n")  # splitlines would also split a string, at U+2028
    objects = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            objects[number] = parse_line(line, f"{path}, line {number}")
    if not objects:
        raise ValueError(f"{path} is empty.")
    return objects


def decode_text(content: bytes, name: str) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}") from error


def parse_line(line: str, place: str) -> JsonObject:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: {error.msg} at column {error.colno}.") from error
    except RecursionError as error:
        raise ValueError(f"{place}: the JSON is nested too deeply.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{place}: each line must be one JSON object.")
    return value
