"""`nemotron-h-vl parse`: documents to Markdown, HTML, JSON and CSV."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from tqdm import tqdm

from nemotron_h_vl.checkpoints.loading import ParseCheckpoint
from nemotron_h_vl.cli.arguments import OWN_FILES, Options, given
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error
from nemotron_h_vl.cli.parse_flags import DEFAULT_PARSE_MODEL, SERVER_FLAGS
from nemotron_h_vl.cli.parse_job import Job
from nemotron_h_vl.cli.parse_outputs import output_names
from nemotron_h_vl.documents.parsers import ModelParser, Parser, ServerParser, parse_pages
from nemotron_h_vl.media.limits import file_limits
from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor


class LocalModel(NamedTuple):
    checkpoint: ParseCheckpoint
    processor: NemotronParseProcessor


class Backend(NamedTuple):
    identity: object  # whatever decides the output, as JSON values: saved pages count only under the same
    make_parser: Callable[[], Parser]  # called only if some page needs it


def run(args: Namespace, options: Options) -> None:
    names = output_names(args.files)
    local = None if args.server is not None else _open_local_model(args)
    saved_limits = local.processor.image_processor._limits if local else {}
    limits = file_limits(saved_limits | options | OWN_FILES)
    jobs = []
    for source, name in names.items():
        try:
            jobs.append(Job(source, name, args, limits))
        except USER_ERRORS as error:
            report_error(error)
    all_are_images = len(jobs) == len(names) and not any(job.file.dpi for job in jobs)
    if args.dpi and all_are_images:
        raise ValueError("--dpi is for PDFs, and images are read at their own size. Leave it out.")

    readable = [job for job in jobs if job.remaining()]
    if readable:
        _run_jobs(readable, _local_backend(local, args) if local else _server_backend(args), args)
    _check_success(jobs, len(names))
    for job in jobs:  # not before, or a second run would refuse to replace the outputs of the first
        job.progress.remove()


def _run_jobs(jobs: list[Job], backend: Backend, args: Namespace) -> None:
    inputs = [job.input.path for job in jobs if job.input.path]
    total = _count_remaining(jobs)
    for job in jobs:
        job.resume([backend.identity, args.max_new_tokens], inputs)
    args.output.mkdir(parents=True, exist_ok=True)
    done = total - _count_remaining(jobs)
    if done:
        report(f"Resuming: {done} of {total} pages are done")

    unfinished = [job for job in jobs if job.remaining()]
    for job in jobs:
        job.write_if_done()
    if not unfinished:
        return
    parser = backend.make_parser()
    _parse_remaining(unfinished, parser, done, total)
    if isinstance(parser, ModelParser) and parser.acceptance_rate is not None:
        report(f"MTP: {parser.acceptance_rate:.0%} of the draft tokens were accepted")


def _parse_remaining(jobs: list[Job], parser: Parser, done: int, total: int) -> None:
    """One queue for all files, so that a server is kept busy by many files of one page."""
    job_of = {job.file: job for job in jobs}
    wanted = []
    for job in jobs:
        wanted += [(job.file, number) for number in job.remaining()]
    with tqdm(total=total, initial=done, unit="page", file=sys.stderr) as bar:
        for file, page in parse_pages(parser, wanted):
            job = job_of[file]
            if page.error is None:
                job.progress.save(page)
            bar.update()
            job.add(page)
            job.write_if_done()


def _count_remaining(jobs: list[Job]) -> int:
    return sum(len(job.remaining()) for job in jobs)


def _check_success(jobs: list[Job], file_count: int) -> None:
    """A file that could not be opened has no job."""
    successes = sum(job.is_written and not job.failed_pages for job in jobs)
    if successes == file_count:
        return
    message = f"{file_count - successes} of {file_count} files failed, in whole or in part."
    if any(job.is_written for job in jobs):
        message += " The rest is written. The same command retries only what failed; other settings need --overwrite."
    raise ValueError(message)


def _server_backend(args: Namespace) -> Backend:
    parser = ServerParser(args.server, **given(args, *SERVER_FLAGS, "max_new_tokens"))
    client = parser._client
    served = client.models()
    if client.model not in served:
        raise ValueError(f"{client.url} serves {list(served)}, and not {client.model!r}. Change --served-model-name.")
    identity = [client.url, client.model, served[client.model]]
    return Backend(identity, lambda: parser)


def _open_local_model(args: Namespace) -> LocalModel:
    checkpoint = ParseCheckpoint(args.model or DEFAULT_PARSE_MODEL, args.revision, args.device, args.dtype)
    return LocalModel(checkpoint, checkpoint.load_processor())


def _local_backend(local: LocalModel, args: Namespace) -> Backend:
    checkpoint = local.checkpoint
    options = {"max_new_tokens": args.max_new_tokens, "use_mtp": args.mtp, "break_loops": bool(args.break_loops)}

    def make_parser() -> Parser:
        checkpoint.check_memory()
        return ModelParser(checkpoint.load_model(), local.processor, **options)

    identity = [str(checkpoint.folder.resolve()), _file_stamps(checkpoint), args.dtype, options]
    return Backend(identity, make_parser)


def _file_stamps(checkpoint: ParseCheckpoint) -> list[tuple[str, int, int]]:
    """A download's folder is named after its commit, and gains files as they are needed. Any other may be rewritten."""
    if checkpoint.source.is_download:
        return []
    stamps = []
    for file in sorted(checkpoint.folder.iterdir()):
        if file.suffix in (".json", ".safetensors"):
            status = file.stat()
            stamps.append((file.name, status.st_size, status.st_mtime_ns))
    return stamps
