"""`nemotron-h-vl batch`: one question for many files, or many chats, with the answers in a JSONL file."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from nemotron_h_vl.checkpoints.staging import check_destination
from nemotron_h_vl.cli.arguments import Options, given
from nemotron_h_vl.cli.batch_inputs import Task, TaskMaker, digest_of, find_files, without_found_sounds
from nemotron_h_vl.cli.batch_local import LocalBackend
from nemotron_h_vl.cli.batch_results import PLACE_FIELDS, Job, Key, Results, key_of, locked
from nemotron_h_vl.cli.batch_resuming import rows_to_keep
from nemotron_h_vl.cli.batch_server import ServerBackend
from nemotron_h_vl.cli.output import report, report_error
from nemotron_h_vl.cli.pages import PageChoice
from nemotron_h_vl.cli.preflight import URL
from nemotron_h_vl.client.openai import JsonObject
from nemotron_h_vl.media.limits import Limits

# With the question and the model, these decide an answer. --max-new-tokens decides only whether it is cut off.
DECIDING_FLAGS = (
    *("system", "response_format", "think", "thinking_budget", "temperature", "seed", "dtype"),
    *("dpi", "max_num_tiles", "fps", "num_frames", "max_frames", "video_pruning_rate"),
    *("max_num_patches", "use_audio_in_video"),
)


class Backend(Protocol):
    model: str
    weights: object  # JSON values that change when the model does
    limits: Limits
    hears: bool

    def start(self) -> None:
        """Called only if there is something to answer."""

    def answer(self, tasks: Iterable[Task]) -> Generator[tuple[Task, JsonObject], None, None]:
        """Each task with the fields of its reply, or with an error, in the order of finishing."""


def run(args: Namespace, options: Options) -> None:
    files = find_files(args.files)
    check_destination(args.output, True, *(Path(name) for name in files if not URL.match(name)))
    with locked(args.output):
        backend: Backend = LocalBackend(args, options) if args.server is None else ServerBackend(args, options)
        if not backend.hears:
            files = without_found_sounds(files, args.files)
        job = Job(args.question, backend.model, digest_of([backend.weights, given(args, *DECIDING_FLAGS)]))
        results = Results(args.output, job, args.overwrite)
        next(results.earlier_rows(), None)  # another job's file is refused before every input is read
        tasks = _list_tasks(files, backend.limits, args)
        done = tasks.keys() & map(key_of, rows_to_keep(results.earlier_rows(), tasks, args))
        remaining = [task for key, task in tasks.items() if key not in done]
        if done:
            report(f"Resuming: {len(done):,} of {len(tasks):,} rows are done")
        if any(task.error is None for task in remaining):
            backend.start()
        results.rewrite(rows_to_keep(results.earlier_rows(), tasks, args))
        counts = _answer(remaining, backend, results, len(done))

    report(f"Wrote {counts['answered']:,} answer(s) to {args.output}")
    if counts["cut off"]:
        report(f"{counts['cut off']:,} of them are cut off. A higher --max-new-tokens answers only those again.")
    if counts["failed"]:
        raise ValueError(f"{counts['failed']:,} of {len(tasks):,} rows failed. The same command tries them again.")


def _list_tasks(files: list[str], limits: Limits, args: Namespace) -> dict[Key, Task]:
    choice = PageChoice(args, allows_shorter=True)
    maker = TaskMaker(args.question, choice, limits)
    tasks: dict[Key, Task] = {}
    for name in tqdm(files, "Opening", unit="file", file=sys.stderr, delay=1, leave=False):
        tasks |= {key_of(task.place): task for task in maker.tasks_of(name)}
    if all(task.error is None for task in tasks.values()):  # a file that did not open may be the PDF
        choice.check_used()
    return tasks


def _answer(tasks: list[Task], backend: Backend, results: Results, done: int) -> Counter[str]:
    counts: Counter[str] = Counter()

    def write(task: Task, fields: JsonObject) -> None:
        results.add(task.place | fields | {"digest": task.digest})
        if "error" in fields:
            counts["failed"] += 1
            report_error(f"{_name_of(task)}: {fields['error']}")
        else:
            counts["answered"] += 1
            counts["cut off"] += not fields["finished"]
        bar.update()

    with tqdm(total=done + len(tasks), initial=done, unit="row", file=sys.stderr, smoothing=0) as bar:
        for task in tasks:
            if task.error is not None:
                write(task, {"error": task.error})
        with closing(backend.answer(task for task in tasks if task.error is None)) as answers:
            for task, fields in answers:
                write(task, fields)
    return counts


def _name_of(task: Task) -> str:
    within = [f"{name} {task.place[name]}" for name in PLACE_FIELDS if name in task.place]
    return ", ".join([task.place["source"], *within])
