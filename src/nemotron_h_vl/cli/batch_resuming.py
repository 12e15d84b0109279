"""Which rows of an earlier run of `batch` still hold."""

import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from nemotron_h_vl.cli.answering import length_of
from nemotron_h_vl.cli.batch_inputs import Task
from nemotron_h_vl.cli.batch_results import Key, key_of
from nemotron_h_vl.cli.preflight import URL
from nemotron_h_vl.client.openai import JsonObject


def rows_to_keep(rows: Iterable[JsonObject], tasks: Mapping[Key, Task], args: Namespace) -> Iterator[JsonObject]:
    """An answer is given up only if its input has changed, or if it was cut off and now has more room."""
    digests: defaultdict[str, set[str | None]] = defaultdict(set)  # by source; None is of what cannot be read
    for (source, _), task in tasks.items():
        digests[source].add(task.digest)

    for row in _with_present_lines(rows, tasks):
        key = key_of(row)
        source, _ = key
        if "error" in row:
            is_kept = source not in digests and not _is_deleted(source)
        elif key in tasks:
            is_kept = _answers(row, tasks[key], args)
        elif "line" in row or "id" in row or source not in digests:
            is_kept = True
        else:  # a page that is not among --pages, or that the document no longer has
            is_kept = not digests[source].isdisjoint([row.get("digest"), None])
        if is_kept:
            yield row


def _with_present_lines(rows: Iterable[JsonObject], tasks: Mapping[Key, Task]) -> Iterator[JsonObject]:
    """A chat without an id takes its answer along when it moves to another line. Equal chats get one each."""
    free_lines: dict[tuple[str, object], list[int]] = {}  # by source and digest
    for (source, _), task in tasks.items():
        if "line" in task.place and task.error is None:
            free_lines.setdefault((source, task.digest), []).append(task.place["line"])

    for row in rows:
        source, _ = key_of(row)
        lines = free_lines.get((source, row.get("digest")))
        if lines is None or "error" in row:
            yield row
        elif lines:
            line = row["line"] if row["line"] in lines else lines[0]
            lines.remove(line)
            yield row | {"line": line}


def _answers(row: JsonObject, task: Task, args: Namespace) -> bool:
    if task.error is not None:  # a file may be readable again later, but a malformed line is not the chat that it was
        return "line" not in row
    has_more_room = not row.get("finished") and row.get("completion_tokens", 0) < length_of(args, "reasoning" in row)
    return row.get("digest") == task.digest and not has_more_room


def _is_deleted(source: str) -> bool:
    return not URL.match(source) and not os.path.lexists(source)
