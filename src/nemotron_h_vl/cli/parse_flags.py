"""The flags of `parse`. Nothing here imports torch, so that --help is quick."""

import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from nemotron_h_vl.checkpoints.published import PARSE
from nemotron_h_vl.cli.flag_values import amount, count, page_ranges
from nemotron_h_vl.cli.output import as_flag
from nemotron_h_vl.cli.shared_flags import (
    SERVED_MODEL_HELP,
    add_device_flags,
    add_limit_flags,
    add_retries_flag,
    add_revision_flag,
)

if TYPE_CHECKING:
    from nemotron_h_vl.documents.rendering import RenderOptions

DEFAULT_PARSE_MODEL = PARSE
PASSWORD_VARIABLE = "NEMOTRON_H_VL_PDF_PASSWORD"

# The flags of `parse` that hold only without --server, and only with it.
LOCAL_FLAGS = ("model", "revision", "device", "dtype", "mtp", "pdf_text", "batch_size", "break_loops")
SERVER_FLAGS = ("served_model_name", "concurrency", "timeout", "retries")
READING_FLAGS = ("max_new_tokens", "second_pass", "stop_loops")  # that both parsers take
# The flags that change only some outputs, and which.
FORMS_OF_FLAG = {
    "leave_out": ("markdown", "html", "csv", "pictures"),
    "mark_pages": ("markdown", "html"),
    "html_tables": ("markdown",),
}


def add_parse_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="a PDF, a TIFF or an image, as a path or a URL; a folder of them; or a JSON file that parse wrote",
    )
    parser.add_argument(
        "--output", metavar="FOLDER", type=Path, default=Path(), help="where to write (default: the working directory)"
    )
    parser.add_argument(
        "--format",
        choices=("markdown", "html", "json", "csv"),
        action="append",
        help="repeat it for several; csv writes the tables (default: markdown)",
    )
    parser.add_argument("--draw", action="store_true", help="also save each page with its boxes")
    parser.add_argument("--pages", type=page_ranges, help="such as 1,4-6,9- (default: all)")
    parser.add_argument(
        "--dpi",
        metavar="N",
        type=amount,
        help="resolution of a PDF's pages (default: 150 for A4 and Letter, and what suits any other page)",
    )
    parser.add_argument("--max-new-tokens", metavar="N", type=count, help="for one page (default: the model's)")
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    parser.add_argument(
        "--password",
        default=os.environ.get(PASSWORD_VARIABLE),
        help=f"for PDFs that are encrypted (default: ${PASSWORD_VARIABLE})",
    )
    parser.add_argument(
        "--second-pass", action="store_true", default=None, help="read each table and chart again, by itself"
    )
    parser.add_argument(
        "--stop-loops", action=BooleanOptionalAction, help="end a page when the model loops (default: do)"
    )

    writing = parser.add_argument_group("what is written")
    writing.add_argument("--pictures", action="store_true", help="also save each picture and chart, and link to it")
    writing.add_argument(
        "--leave-out",
        metavar="CLASSES",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        help="such as page-header,page-footer",
    )
    writing.add_argument("--mark-pages", action="store_true", help="put each page's number ahead of it")
    writing.add_argument("--html-tables", action="store_true", help="write the tables in Markdown as HTML, with spans")

    local = parser.add_argument_group("on this machine")
    local.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help=f"a repo id or a folder (default: {DEFAULT_PARSE_MODEL})"
    )
    add_revision_flag(local)
    add_device_flags(local, default_dtype="chosen for the device")
    local.add_argument(
        "--mtp",
        action=BooleanOptionalAction,
        help="speculative decoding with the model's MTP head (default: where that is faster)",
    )
    local.add_argument(
        "--pdf-text",
        action=BooleanOptionalAction,
        help="speculative decoding from a PDF's own text (default: on a CPU, and with --mtp)",
    )
    local.add_argument("--batch-size", metavar="N", type=count, help="pages at once (default: 32 on a GPU, else 1)")
    local.add_argument("--break-loops", action="store_true", default=None, help="end a block that repeats itself")

    server = parser.add_argument_group("on a vLLM server")
    server.add_argument("--server", metavar="URL", help="such as http://localhost:8000/v1")
    server.add_argument("--served-model-name", metavar="NAME", help=SERVED_MODEL_HELP)
    server.add_argument("--concurrency", metavar="N", type=count, help="pages at once (default: 8)")
    server.add_argument("--timeout", metavar="SECONDS", type=amount, help="for one page (default: 600)")
    add_retries_flag(server)
    add_limit_flags(parser, without=["max_total_tiles", "max_prompt_tokens", "max_audio_seconds"])


def check_parse_flags(parser: ArgumentParser, args: Namespace) -> None:
    if args.server is None:
        misplaced: tuple[str, ...] = SERVER_FLAGS
        complaint = "needs --server"
    else:
        misplaced = LOCAL_FLAGS
        complaint = "is for a local model, and not for --server"
    for flag in given_flags(args, misplaced):
        parser.error(f"{flag} {complaint}")
    if (args.batch_size or 1) > 1 and (args.mtp or args.pdf_text):
        parser.error("--mtp and --pdf-text take one page at a time. Leave them out, or --batch-size")
    for name, forms in FORMS_OF_FLAG.items():
        if getattr(args, name) and requested_forms(args).isdisjoint(forms):
            parser.error(f"{as_flag(name)} changes none of these outputs. Add --format {forms[0]}, or leave it out")
    try:
        render_options(args)
    except ValueError as error:
        parser.error(f"--leave-out: {error}")


def given_flags(args: Namespace, names: Iterable[str]) -> list[str]:
    """Those of these flags that are on the command line, as they were typed."""
    values = {name: getattr(args, name) for name in names}
    return [as_flag(f"no_{name}" if value is False else name) for name, value in values.items() if value is not None]


def requested_forms(args: Namespace) -> set[str]:
    extras = [name for name in ("draw", "pictures") if getattr(args, name)]
    return {*(args.format or ["markdown"]), *extras}


def render_options(args: Namespace) -> "RenderOptions":
    from nemotron_h_vl.documents.rendering import RenderOptions

    return RenderOptions(leave_out=args.leave_out, mark_pages=args.mark_pages, html_tables=args.html_tables)
