"""What is typed, pasted, dragged or piped into `chat`: its lines, and the names of files in them."""

# Not pathlib, which raises on a name that is as long as a data URL.
# ruff: noqa: PTH110, PTH111, PTH113, PTH117, PTH207

import glob
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from nemotron_h_vl.cli.output import report

IS_WINDOWS = os.name == "nt"


def read_lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and a history
    while True:
        try:
            line = input("> ") if interactive else _piped_line()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            report("\n/quit or Ctrl-D leaves.")
            continue
        line = line.removeprefix("\ufeff").rstrip()
        if line in ("/quit", "/exit"):
            return
        if line:
            yield line


def _piped_line() -> str:
    """Windows decodes a pipe by its code page, though most files and programs write UTF-8."""
    line = input()
    with suppress(UnicodeError):
        return line.encode(sys.stdin.encoding or "utf-8", "surrogateescape").decode("utf-8")
    return line


def is_dragged_file(line: str) -> bool:
    """A terminal writes the full path of a file that is dragged into it, and may quote it or escape its spaces."""
    if not os.path.isabs(os.path.expanduser(line.lstrip("'\""))):
        return False
    try:
        return all(os.path.isfile(os.path.expanduser(word)) for word in _words(line))
    except ValueError:  # an apostrophe in a sentence
        return False


def file_names(text: str) -> list[str]:
    """One name as it stands, or several with a shell's quoting and wildcards."""
    if not text:
        raise ValueError("/attach needs the name of a file.")
    names = []
    for word in _words(text):
        name = os.path.expanduser(word)
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name))
        names += matches or [name]  # a name that matches nothing is reported when it is opened
    return names


def quoted(name: str) -> str:
    """As it has to be typed into a shell."""
    return f'"{name}"' if IS_WINDOWS else shlex.quote(name)


def _words(text: str) -> list[str]:
    if os.path.exists(os.path.expanduser(text)):
        return [text]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if IS_WINDOWS:  # where a backslash separates folders
        lexer.escape = ""
    return list(lexer)
