"""Read a JSONL file as editors and shells save it: in any UTF, with a BOM, CRLF or blank lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_objects(path: Path) -> dict[int, dict[str, Any]]:
    """By line number."""
    if not (objects := dict(_parse(path))):
        raise ValueError(f"{path} is empty.")
    return objects


def _parse(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    for number, line in enumerate(text.split("\n"), 1):  # splitlines would also split inside a string, at U+2028
        if line.strip():
            try:
                value = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: {error.msg} at column {error.colno}.") from error
            if not isinstance(value, dict):
                raise ValueError(f"{path}, line {number}: each line must be one JSON object.")
            yield number, value
