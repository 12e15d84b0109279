"""The inputs of `batch` -> a task for each row. Nothing is decoded, and no chat is kept, until its turn comes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from nemotron_h_vl.cli.attachments import MEDIA_SUFFIXES, SOUND_SUFFIXES, open_item
from nemotron_h_vl.cli.batch_flags import holds_chats
from nemotron_h_vl.cli.batch_results import key_of
from nemotron_h_vl.cli.chats import media_part, read_messages
from nemotron_h_vl.cli.json_lines import parse_line
from nemotron_h_vl.cli.output import USER_ERRORS, describe_with_flags, report
from nemotron_h_vl.cli.pages import PageChoice, Pages
from nemotron_h_vl.cli.preflight import URL
from nemotron_h_vl.client.openai import JsonObject
from nemotron_h_vl.documents.page_files import name_of
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.prompts.messages import Message, text_part

CHAT_KEYS = ("id", "messages", "tools")
DIGEST_LENGTH = 16  # hexadecimal digits


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[JsonObject] | None = None


def _unreadable() -> Chat:
    raise ValueError("The input could not be opened.")


class Task(NamedTuple):
    place: JsonObject  # the first fields of its row: the source, and any page, line or id
    digest: str | None = None  # of the file or the chat
    read: Callable[[], Chat] = _unreadable
    error: str | None = None  # in place of those two


def find_files(names: Iterable[str]) -> list[str]:
    """Each once, with a folder's files in its place. A folder that cannot be listed stays."""
    found: dict[object, str] = {}
    for name in names:
        for file in _search(name) if os.path.isdir(name) else [name]:  # noqa: PTH112 (it may be a long URL)
            found.setdefault(file if URL.match(file) else key_of({"source": file}), file)
    return list(found.values())


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


class TaskMaker:
    def __init__(self, question: str | None, choice: PageChoice, limits: Limits) -> None:
        self.question = [] if question is None else [text_part(question)]
        self.choice = choice
        self.limits = limits

    def tasks_of(self, name: str) -> list[Task]:
        """A file that cannot be opened has one, with the error."""
        place = {"source": _source_of(name)}
        try:
            return list(self._chat_tasks(Path(name), place) if holds_chats(name) else self._file_tasks(name, place))
        except USER_ERRORS as error:
            return [Task(place, error=describe_with_flags(error))]

    def _file_tasks(self, name: str, place: JsonObject) -> Iterator[Task]:
        if os.path.isdir(name):  # noqa: PTH112 (it may be a long URL)
            raise OSError(f"The folder {name} cannot be read.")
        file = MediaFile(name, self.limits)
        digest = file.digest().hex()[:DIGEST_LENGTH]
        pages = self.choice.open(file, self.limits)
        if pages is None:
            yield Task(place, digest, partial(self._read_file, file))
            return
        for number in pages.numbers:
            yield Task(place | {"page": number}, digest, partial(self._read_page, pages, number))

    def _read_file(self, file: MediaFile) -> Chat:
        item = open_item(file, self.limits)
        return Chat([{"role": "user", "content": [media_part(item.kind, item.source), *self.question]}])

    def _read_page(self, pages: Pages, number: int) -> Chat:
        return Chat([{"role": "user", "content": [media_part("image", pages.read(number)), *self.question]}])

    def _chat_tasks(self, path: Path, place: JsonObject) -> Iterator[Task]:
        """A chat is known by its id, or else by its line."""
        lines_of_ids: dict[str, int] = {}
        for number, position, line in _lines_of(path):
            by_line = place | {"line": number}
            try:
                chat = parse_line(line.rstrip(), f"Line {number}")
            except ValueError as error:
                yield Task(by_line, error=str(error))
                continue
            digest = digest_of(chat)
            read = partial(self._read_chat, path, position, digest)
            if "id" not in chat:
                yield Task(by_line, digest, read)
                continue
            first = lines_of_ids.setdefault(json.dumps(chat["id"]), number)
            if first == number:
                yield Task(place | {"id": chat["id"]}, digest, read)
            else:
                yield Task(by_line, error=f"Line {first} has the same id. Give each chat its own.")

    def _read_chat(self, path: Path, position: int, digest: str) -> Chat:
        with _open_text(path) as file:
            file.seek(position)
            chat = parse_line(file.readline(), f"{path} has changed during the run")
        if digest_of(chat) != digest:
            raise ValueError(f"{path} has changed during the run. Run the command again.")
        unknown = chat.keys() - set(CHAT_KEYS)
        if unknown:
            raise ValueError(f"A chat has the keys {', '.join(map(repr, CHAT_KEYS))}, and not {min(unknown)!r}.")
        tools = chat.get("tools") or None
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise ValueError("'tools' is a list of objects.")
        messages = read_messages(chat.get("messages"), path.parent, self.limits)
        if self.question:
            messages.append({"role": "user", "content": self.question})
        if messages[-1]["role"] == "assistant":
            raise ValueError("The chat ends with an answer. Leave that out, or give a QUESTION to follow it.")
        return Chat(messages, tools)


def without_found_sounds(files: list[str], named: list[str]) -> list[str]:
    """For a model that is not known to hear. A sound that was named stays, and gets the model's own answer."""
    sounds = {name for name in files if name.lower().endswith(SOUND_SUFFIXES)} - set(named)
    if sounds:
        report(f"Skipping {len(sounds):,} sound(s), such as {min(sounds)}. If the model hears, name each of them.")
    if len(sounds) == len(files):
        raise ValueError("There are no images, videos or PDFs.")
    return [name for name in files if name not in sounds]


def _source_of(name: str) -> str:
    """A URL's query may hold a key, and may also be all that tells it from another URL."""
    if not URL.match(name):
        return os.path.normpath(name)
    shown = name_of(name)
    return shown if shown == name else f"{shown or 'data:'}#{digest_of(name)}"


def _search(folder: str) -> list[str]:
    """By suffix, since a folder of pictures often holds labels and notes too. Hidden files do not count."""
    found: list[str] = []
    skipped: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=lambda error: found.append(error.filename)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        skipped += [str(Path(parent, name)) for name in folders if Path(parent, name).is_symlink()]
        for name in sorted(name for name in files if not name.startswith(".")):
            kept = found if name.lower().endswith(MEDIA_SUFFIXES + SOUND_SUFFIXES) else skipped
            kept.append(str(Path(parent, name)))
    if skipped:
        report(f"Skipping {len(skipped):,} file(s) of other kinds, or links to folders, such as {skipped[0]}")
    if not found:
        raise ValueError(f"The folder {folder} has no images, videos or PDFs.")
    return found


def _open_text(path: Path) -> IO[str]:
    """A byte that is not UTF-8 spoils only its own line."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape")


def _lines_of(path: Path) -> Iterator[tuple[int, int, str]]:
    """The number, the position and the text of each line that is not blank."""
    is_empty = True
    with _open_text(path) as file:
        position = file.tell()
        for number, line in enumerate(iter(file.readline, ""), 1):
            if line.strip():
                is_empty = False
                yield number, position, line
            position = file.tell()
    if is_empty:
        raise ValueError(f"{path} is empty.")
