"""The output of `batch`: a JSONL file with a row for each input, which is also all that a later run needs to go on."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from nemotron_h_vl.checkpoints.staging import SHORT_NAME, staged
from nemotron_h_vl.cli.preflight import URL
from nemotron_h_vl.client.openai import JsonObject

PLACE_FIELDS = ("page", "line", "id")
ROW_START = b'{"source": '
START_AGAIN = "Choose another --output, or pass --overwrite to start again."

Key = tuple[str, str]  # a source, and the place in it


class Job(NamedTuple):
    """The last fields of every row. Answers belong together only if these are the same."""

    question: str | None
    model: str
    settings: str  # a digest of all else that decides an answer


def key_of(row: Mapping[str, object]) -> Key:
    """The same for a task's place and for its row, however the path was written."""
    source = str(row["source"])
    place = json.dumps({name: row[name] for name in PLACE_FIELDS if name in row})
    return source if URL.match(source) else os.path.abspath(source), place  # noqa: PTH100 (a link is its own input)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Two runs on one file would answer each input twice. The system frees the lock if the process is killed."""
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is not a regular file. Name a file such as answers.jsonl.")
    path = path.resolve()
    lock = FileLock(path.with_name(f".{path.name[:SHORT_NAME]}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OSError(f"Another run is writing {path}. Wait for it, or choose another --output.") from None
    try:
        yield
    finally:
        lock.release()


class Results:
    def __init__(self, path: Path, job: Job, overwrite: bool) -> None:
        self.path = path
        self.job = job
        self.overwrite = overwrite

    def earlier_rows(self) -> Iterator[JsonObject]:
        """Raises if the file is not an output of this job. A last row that a kill has cut short is not seen."""
        if self.overwrite or not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                row = _parse_row(line)
                if row is not None:
                    self._check_job(row)
                    yield row
                elif line.strip() and not _is_cut_short(line):
                    raise ValueError(f"{self.path}, line {number} is not a row that batch wrote. {START_AGAIN}")

    def rewrite(self, rows: Iterable[JsonObject]) -> None:
        """Before any new row is written, so that the file never has two for one input."""
        with staged(self.path, overwrite=True) as new:
            with new.open("wb") as file:
                file.writelines(map(_encode, rows))
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave an empty file in place of the answers
            if self.path.exists():
                shutil.copymode(self.path, new)

    def add(self, fields: JsonObject) -> None:
        with self.path.open("ab") as file:
            file.write(_encode(fields | self.job._asdict()))

    def _check_job(self, row: JsonObject) -> None:
        """A failure is tried again anyway, so the flags may change to mend it."""
        if "error" in row:
            return
        if row["question"] != self.job.question:
            difference = f"to another question, {row['question']!r:.200}"
        elif row["model"] != self.job.model:
            difference = f"from the model {row['model']}, and this run has {self.job.model}"
        elif row["settings"] != self.job.settings:
            difference = "from other weights, or with other flags such as --system, --schema or --think"
        else:
            return
        raise ValueError(f"{self.path} has answers {difference}. {START_AGAIN}")


def _parse_row(line: bytes) -> JsonObject | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and row.keys() >= {"source", *Job._fields}
    return row if is_row else None


def _is_cut_short(line: bytes) -> bool:
    """A power cut can also leave zeros where the data was to go."""
    return not line.endswith(b"\n") and ROW_START.startswith(line.rstrip(b"\0")[: len(ROW_START)])


def _encode(row: JsonObject) -> bytes:
    """A file's name can hold code points that UTF-8 cannot. Python's escapes for them are JSON's too."""
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
