"""`nemotron-h-vl parse`: documents to Markdown, HTML, JSON and CSV."""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemotron_h_vl.checkpoints.loading import ParseCheckpoint
from nemotron_h_vl.checkpoints.staging import SHORT_NAME, check_destination, staged
from nemotron_h_vl.cli.main import DEFAULT_PARSE_MODEL
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error, report_warning
from nemotron_h_vl.cli.parse_outputs import SUFFIXES, output_names, write_output
from nemotron_h_vl.cli.progress import Progress
from nemotron_h_vl.documents import Document, Page
from nemotron_h_vl.documents.page_files import name_of, open_pages
from nemotron_h_vl.documents.parsers import ModelParser, Parser, ServerParser, failed_page, parse_pages
from nemotron_h_vl.media.limits import Limits


class Job:
    """One input, from its pages to its outputs."""

    def __init__(self, source: str, name: str, args: Namespace, limits: Limits) -> None:
        self.source, self.name, self.folder, self.overwrite = name_of(source), name, args.output, args.overwrite
        self.file = open_pages(source, limits, args.dpi)
        count = len(self.file.sizes)
        ranges = args.pages or [(1, count)]
        self.numbers = self.file.select(
            n for first, last in ranges for n in range(first, (last or max(first, count)) + 1)
        )
        forms = [*(args.format or ["markdown"]), *(["draw"] if args.draw else [])]
        self.outputs: dict[str, Path] = {form: self.folder / (name + SUFFIXES[form]) for form in forms}
        self.pages: dict[int, Page] = {}
        self.failed, self.is_written = 0, False
        for number in self.numbers:
            try:
                self.file.check(number)
            except ValueError as error:
                self.add(failed_page(number, error))

    def resume(self, settings: object, inputs: list[Path]) -> None:
        """Take up the pages of an earlier run, and make sure that the outputs can be written."""
        identity = [self.file.source.digest().hex(), self.file.dpi, settings]
        self.progress = Progress(self.folder / f".{self.name[:SHORT_NAME]}.progress", identity)
        for form, path in self.outputs.items():
            if path.exists() and path.is_dir() != (form in ("csv", "draw")):
                raise FileExistsError(f"{path} is in the way, and is not an output. Move it, or pass another --output.")
            check_destination(path, self._may_replace(path), *(inputs if path.exists() else ()))
        for number in self.remaining():
            if page := self.progress.load(number):
                self.add(page)

    def remaining(self) -> list[int]:
        return [number for number in self.numbers if number not in self.pages]

    def add(self, page: Page) -> None:
        self.pages[page.number], where = page, f"{self.source}, page {page.number}"
        if page.error is not None:
            self.failed += 1
            report_error(f"{where}: {page.error}")
        if page.cut_off:
            report_warning(f"{where} was cut off at the length limit. What was read is kept.")
        if count := sum(block.problem == "unparsed" for block in page.blocks):
            report_warning(
                f"{where}: {count} of {len(page.blocks)} blocks could not be parsed, and are kept as written."
            )

    def write_if_done(self) -> None:
        if len(self.pages) < len(self.numbers) or self.failed == len(self.numbers):
            return
        document = Document(source=self.source, pages=tuple(self.pages[number] for number in self.numbers))
        try:
            for form, path in self.outputs.items():
                with staged(path, self._may_replace(path)) as new:
                    write_output(form, new, document, self.file)
                    self.progress.note_output(new, self.numbers)
                report(f"Wrote {path}")
            self.is_written = True
        except OSError as error:  # its pages are saved, and the other files go on
            report_error(f"{self.source}: {error}")
        self.pages.clear()  # a run of many files holds the text of only a few

    def _may_replace(self, path: Path) -> bool:
        return self.overwrite or self.progress.wrote(path, self.numbers)


def run(args: Namespace, options: dict[str, Any]) -> None:
    names, jobs = output_names(args.files), []
    for source, name in names.items():
        try:
            jobs.append(Job(source, name, args, Limits(**options)))
        except USER_ERRORS as error:
            report_error(error)
    if args.dpi and len(jobs) == len(names) and not any(job.file.dpi for job in jobs):
        raise ValueError("--dpi is for PDFs, and images are read at their own size. Leave it out.")
    if readable := [job for job in jobs if job.remaining()]:
        _parse(readable, args)
    if failures := len(names) - sum(job.is_written and not job.failed for job in jobs):
        retry = " The rest is written. The same command retries only what failed; other settings need --overwrite."
        advice = retry if any(job.is_written for job in jobs) else ""
        raise ValueError(f"{failures} of {len(names)} files failed, in whole or in part.{advice}")
    for job in jobs:  # not before, or a second run would refuse to replace the outputs of the first
        job.progress.remove()


def _parse(jobs: list[Job], args: Namespace) -> None:
    settings, make_parser = _on_server(args) if args.server is not None else _on_this_machine(args)
    inputs, total = [job.file.source.path for job in jobs if job.file.source.path], _count_remaining(jobs)
    for job in jobs:
        job.resume([settings, args.max_new_tokens], inputs)
    args.output.mkdir(parents=True, exist_ok=True)
    if done := total - _count_remaining(jobs):
        report(f"Resuming: {done} of {total} pages are done")
    # One queue for all files, so that a server is kept busy by many files of one page.
    wanted, job_of = [(job.file, number) for job in jobs for number in job.remaining()], {job.file: job for job in jobs}
    for job in jobs:
        job.write_if_done()
    if not wanted:
        return
    parser = make_parser()
    with tqdm(total=total, initial=done, unit="page", file=sys.stderr) as bar:
        for file, page in parse_pages(parser, wanted):
            job = job_of[file]
            if page.error is None:
                job.progress.save(page)
            bar.update()
            job.add(page)
            job.write_if_done()
    if isinstance(parser, ModelParser) and parser.acceptance_rate is not None:
        report(f"MTP: {parser.acceptance_rate:.0%} of the drafts were accepted")


def _count_remaining(jobs: list[Job]) -> int:
    return sum(len(job.remaining()) for job in jobs)


def _on_server(args: Namespace) -> tuple[object, Callable[[], Parser]]:
    """What decides the output, and a way to get the parser."""
    names = ("served_model_name", "max_new_tokens", "concurrency", "timeout")
    parser = ServerParser(args.server, **{name: value for name in names if (value := getattr(args, name))})
    client = parser._client
    if client.model not in (served := client.models()):
        raise ValueError(f"{client.url} serves {list(served)}, and not {client.model!r}. Change --served-model-name.")
    return [client.url, client.model, served[client.model]], lambda: parser


def _on_this_machine(args: Namespace) -> tuple[object, Callable[[], Parser]]:
    """The same. The weights are loaded only if some page needs them."""
    checkpoint = ParseCheckpoint(args.model or DEFAULT_PARSE_MODEL)
    options = {"max_new_tokens": args.max_new_tokens, "use_mtp": args.mtp, "break_loops": bool(args.break_loops)}

    def load() -> Parser:
        checkpoint.check_memory()
        return ModelParser(checkpoint.load_model(args.dtype), checkpoint.load_processor(), **options)

    # A download's folder is named after its commit, and gains files as they are needed. Any other may be rewritten.
    files = sorted(checkpoint.folder.iterdir()) if Path(checkpoint.name).expanduser().is_dir() else []
    stamps = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.suffix in (".json", ".safetensors")
    ]
    return [str(checkpoint.folder.resolve()), stamps, args.dtype, options], load
