"""The file of results: one JSON object a line, each with a `stage` and a `kind`.

| kind    | other keys                                                          |
| start   | rehearsal. A stage's earlier records no longer count                |
| machine | description, bandwidth (bytes/s), flops, architecture               |
| figure  | name, value, unit, limit (the hardware's, in the same unit) or null |
| check   | name, passed, detail                                                |
| note    | text                                                                |
| stop    | reason, from a step that is skipped or raises                       |
| end     | status, reason, seconds, and the description of the machine         |
"""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

FILE_NAME = "results.jsonl"
Record = dict[str, Any]


class Status(StrEnum):
    DONE = "done"
    SKIPPED = "skipped"
    FAILED = "failed a check"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    UNFINISHED = "unfinished"  # the run ended during it
    NOT_RUN = "not run"


FAULTS = (Status.FAILED, Status.CRASHED, Status.TIMED_OUT)
PENDING = (Status.UNFINISHED, Status.NOT_RUN)


@dataclass(frozen=True)
class Results:
    folder: Path
    is_rehearsal: bool

    @classmethod
    def begin(cls, folder: Path, earlier: Path | None, is_rehearsal: bool) -> Self:
        """Results in `folder` that begin with a copy of the earlier ones."""
        results = cls(folder.resolve(), is_rehearsal)
        continues_in_place = earlier is not None and earlier.resolve() == results.file
        if results.file.exists() and not continues_in_place:
            raise SystemExit(f"{folder} has results already. Pass --resume {results.file}, or choose another --out.")
        records = [] if earlier is None else _read_to_resume(earlier, is_rehearsal)
        folder.mkdir(parents=True, exist_ok=True)
        results.file.write_text("".join(map(_line, records)))
        return results

    @property
    def file(self) -> Path:
        return self.folder / FILE_NAME

    def append(self, stage: str, kind: str, **fields: object) -> None:
        with self.file.open("a") as file:
            file.write(_line({"stage": stage, "kind": kind, **fields}))

    def find(self, kind: str, stage: str | None = None) -> list[Record]:
        """The records of this kind from the latest attempt at one stage, or at each."""
        latest: dict[str, list[Record]] = {}
        for record in _read(self.file):
            if record["kind"] == "start":
                latest[record["stage"]] = []
            latest[record["stage"]].append(record)
        found = []
        for name, records in latest.items():
            if stage in (None, name):
                found += [record for record in records if record["kind"] == kind]
        return found

    def status_of(self, stage: str) -> Status:
        ends = self.find("end", stage)
        if ends:
            return Status(ends[0]["status"])
        if not all(check["passed"] for check in self.find("check", stage)):
            return Status.FAILED
        return Status.UNFINISHED if self.find("start", stage) else Status.NOT_RUN


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"


def _read(file: Path) -> list[Record]:
    """A line without its end was cut off when its machine stopped, or is being written now."""
    *whole_lines, _ = file.read_text().split("\n")
    return [json.loads(line) for line in whole_lines]


def _read_to_resume(file: Path, is_rehearsal: bool) -> list[Record]:
    try:
        records = _read(file)
        starts = [record for record in records if record["kind"] == "start"]
    except (ValueError, KeyError, TypeError):
        raise SystemExit(f"--resume is {file}, which is not the {FILE_NAME} of a GPU check.") from None
    if any(start["rehearsal"] != is_rehearsal for start in starts):
        raise SystemExit(f"Only one of {file} and this run is a rehearsal, so they cannot be mixed. Drop --resume.")
    return records
