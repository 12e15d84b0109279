"""What a command can check and read before it imports torch, which takes seconds."""

# Not pathlib, which raises on a name that is as long as a question or a data URL.
# ruff: noqa: PTH110, PTH113, PTH116

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from nemotron_h_vl.cli.json_lines import decode_text
from nemotron_h_vl.client.openai import JsonObject

STDIN = "-"
URL = re.compile(r"\w\w+://|data:", re.IGNORECASE)  # one letter is a Windows drive


def prepare(args: Namespace) -> None:
    """Reads a question that is `-` into `args.question`, and the file of --schema into `args.response_format`."""
    if args.command == "tiles":
        _check_names([args.file])
    if args.command not in ("ask", "chat", "batch", "serve"):
        return
    for folder in (args.model, args.adapter):
        _check_folder(folder)
    if args.command == "serve":
        return
    if args.command != "chat" and args.question not in (None, STDIN):
        _check_question(args)
    _check_names([name for name in args.files if name != STDIN])
    args.response_format = _read_schema(args.schema) if args.schema else None
    args.think = args.think or args.thinking_budget is not None
    if args.command == "chat":
        _check_names([str(args.resume)] if args.resume else [])
    elif args.question == STDIN:
        args.question = _read_question()


def read_json_file(path: Path) -> object:
    try:
        return json.loads(decode_text(path.read_bytes(), str(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}.") from error


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if URL.match(name):
            continue
        try:
            os.stat(name)
        except OSError as error:
            raise ValueError(f"Cannot read the file {name[:1000]!r}: {error.strerror}") from error


def _check_folder(name: str | None) -> None:
    """Only a name that cannot be a repo id."""
    if name and (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise FileNotFoundError(f"{name} is not a folder.")


def _read_schema(path: Path) -> JsonObject:
    _check_names([str(path)])
    schema = read_json_file(path)
    if not isinstance(schema, dict):
        raise ValueError(f'{path} is not a JSON schema, which is an object such as {{"type": "string"}}.')
    return schema


def _read_question() -> str:
    question = decode_text(sys.stdin.buffer.read(), "The question on stdin").replace("\r\n", "\n").strip()
    if not question:
        raise ValueError("The question is -, and stdin is empty. Pipe the question in, or write it in place of the -.")
    return question


def _check_question(args: Namespace) -> None:
    """Someone who leaves out the question, or writes it last, puts a file's name in its place."""
    text = args.question
    if args.command == "batch":
        is_missing = os.path.exists(text) or not text.strip()
    elif args.files:  # a picture may go without words, and a word may happen to be a file's name
        is_missing = os.path.isfile(text) and bool(Path(text).suffix)
    else:
        is_missing = os.path.isfile(text) or not text.strip()
    if is_missing:
        raise ValueError(f'{text!r} is not a question. Write: nemotron-h-vl {args.command} "QUESTION" FILE...')
