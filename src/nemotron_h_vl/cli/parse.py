"""`nemotron-h-vl parse`: documents to Markdown, HTML, JSON and CSV."""

import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from nemotron_h_vl.cli.arguments import OWN_FILES, Options
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error, report_warning
from nemotron_h_vl.cli.parse_backends import Backend, local_backend, open_local_model, server_backend
from nemotron_h_vl.cli.parse_flags import LOCAL_FLAGS, READING_FLAGS, given_flags
from nemotron_h_vl.cli.parse_inputs import Inputs, find_inputs, is_saved_document
from nemotron_h_vl.cli.parse_job import Job, ReadingJob, RenderingJob
from nemotron_h_vl.cli.parse_progress import PageProgress
from nemotron_h_vl.cli.parse_store import Store
from nemotron_h_vl.client.retries import ServerDownError
from nemotron_h_vl.documents.page_files import Pdf
from nemotron_h_vl.documents.page_queue import parse_pages
from nemotron_h_vl.documents.parsers import ModelParser, Parser
from nemotron_h_vl.media.limits import Limits, file_limits


def run(args: Namespace, options: Options) -> None:
    _check_output_folder(args.output)
    inputs = find_inputs(args.files)
    needs_model = not all(is_saved_document(file.source) for file in inputs.files)
    local = open_local_model(args) if needs_model and args.server is None else None
    saved_limits = local.processor.image_processor._limits if local else {}
    store = Store(args.output)
    jobs = _open_jobs(inputs, args, file_limits(saved_limits | options | OWN_FILES), store)
    if len(jobs) == len(inputs.files):
        _refuse_idle_flags(jobs, args)
    _refuse_to_replace_inputs(jobs)

    for job in jobs:
        if not job.numbers:
            report_warning(f"{job.name} has none of the pages that were asked for.")
            job.has_succeeded = True
        elif isinstance(job, RenderingJob):
            _start(job, reader=None)
    readable = [job for job in jobs if isinstance(job, ReadingJob) and job.has_readable_pages()]
    if readable:
        _read(readable, local_backend(local, args) if local else server_backend(args, store), args)
    _conclude(jobs, len(inputs.files) + inputs.unreadable_folders)


def _check_output_folder(output: Path) -> None:
    for path in (output, *output.parents):
        if path.is_file():
            raise ValueError(f"--output takes a folder to write in, and {path} is a file.")


def _open_jobs(inputs: Inputs, args: Namespace, limits: Limits, store: Store) -> list[Job]:
    jobs: list[Job] = []
    for file in inputs.files:
        kind = RenderingJob if is_saved_document(file.source) else ReadingJob
        try:
            jobs.append(kind(file, args, limits, store, inputs.is_batch))
        except USER_ERRORS as error:
            report_error(error)
    return jobs


def _refuse_idle_flags(jobs: list[Job], args: Namespace) -> None:
    reading = [job for job in jobs if isinstance(job, ReadingJob)]
    idle = [] if reading else given_flags(args, ("server", "dpi", *LOCAL_FLAGS, *READING_FLAGS))
    if idle:
        raise ValueError(f"{idle[0]} is for reading pages, and a saved document has been read. Leave it out.")
    if args.dpi and not any(isinstance(job.file, Pdf) for job in reading):
        raise ValueError("--dpi is for PDFs, and images are read at their own size. Leave it out.")


def _refuse_to_replace_inputs(jobs: list[Job]) -> None:
    holding_inputs: set[Path] = set()
    for job in jobs:
        if job.input.path:
            path = job.input.path.resolve()
            holding_inputs.update([path, *path.parents])
    for job in jobs:
        for output in job.outputs.paths.values():
            if output.resolve() in holding_inputs:
                raise ValueError(f"Writing {output} would replace the input. Choose another place.")


def _start(job: Job, reader: object) -> bool:
    """Write what needs no model. False if the job cannot go on, which stops no other."""
    try:
        job.plan(reader)
    except USER_ERRORS as error:
        report_error(error)
        return False
    job.write_if_done()
    return True


def _read(jobs: list[ReadingJob], backend: Backend, args: Namespace) -> None:
    args.output.mkdir(parents=True, exist_ok=True)
    started = [job for job in jobs if _start(job, backend.identity)]
    unfinished = [job for job in started if job.remaining()]
    if not unfinished:
        return
    total = sum(len(job.numbers) for job in started)
    done = total - sum(len(job.remaining()) for job in unfinished)
    if done:
        report(f"Resuming: {done} of {total} pages are done")
    try:
        parser = backend.make_parser()
        _parse_remaining(unfinished, parser, done, total)
    except ServerDownError as error:
        raise OSError(f"{error}\nThe pages that were read are saved. The same command goes on from there.") from error
    if isinstance(parser, ModelParser) and parser.acceptance_rate is not None:
        accepted = f"{parser.acceptance_rate:.0%} of the draft tokens were accepted"
        report(f"Speculative decoding: {parser.tokens_per_step:.1f} tokens a step, and {accepted}")


def _parse_remaining(jobs: list[ReadingJob], parser: Parser, done: int, total: int) -> None:
    """One queue for all files, so that a server is kept busy by many files of one page. Copies are read once."""
    by_content = defaultdict(list)
    for job in jobs:
        by_content[job.saved.folder].append(job)
    copies_of = {copies[0].file: copies for copies in by_content.values()}
    tasks = [task for copies in copies_of.values() for task in copies[0].tasks()]
    # Pages that always fail would otherwise make the server seem down before any new page is sent.
    tasks.sort(key=lambda task: copies_of[task.file][0].saved.has_failed(task.number))

    with tqdm(total=total, initial=done, unit="page", file=sys.stderr) as bar:
        if isinstance(parser, ModelParser):
            parser.on_progress = PageProgress(bar)
        for file, page, is_final, is_second_pass in parse_pages(parser, tasks):
            copies = copies_of[file]
            copies[0].saved.save(page, is_second_pass)
            if not is_final:
                continue
            for job in copies:
                bar.set_postfix_str("", refresh=False)
                bar.update()
                job.add(page)
                job.write_if_done()


def _conclude(jobs: list[Job], file_count: int) -> None:
    """A file that could not be opened has no job."""
    unchanged = sum(job.has_succeeded and not job.is_written for job in jobs if job.numbers)
    if unchanged:
        report(f"Up to date: {unchanged} of {file_count} files")
    failures = file_count - sum(job.has_succeeded for job in jobs)
    if not failures:
        return
    message = f"{failures} of {file_count} files failed, in whole or in part."
    if any(job.is_written for job in jobs):
        message += " The rest is written."
        if any(job.has_pages_to_retry for job in jobs):
            message += " The same command retries only what failed."
    raise ValueError(message)
