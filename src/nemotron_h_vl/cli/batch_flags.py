"""The flags of `batch`. Nothing here imports torch, so that --help is quick."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nemotron_h_vl.cli.answer_flags import add_answer_flags, add_model_flags, add_page_flags
from nemotron_h_vl.cli.flag_values import amount, count
from nemotron_h_vl.cli.output import as_flag
from nemotron_h_vl.cli.preflight import STDIN
from nemotron_h_vl.cli.shared_flags import SERVED_MODEL_HELP, add_retries_flag

CHATS_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".parquet", ".tsv", ".xlsx")
# The flags that hold only without --server, and only with it. A server samples and limits by its own settings.
LOCAL_FLAGS = (
    *("model", "revision", "adapter", "device", "dtype", "batch_size"),
    *("fps", "num_frames", "max_frames", "video_pruning_rate", "max_total_tiles", "max_prompt_tokens"),
    "max_audio_seconds",
)
SERVER_FLAGS = ("served_model_name", "concurrency", "timeout", "retries")


def add_batch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("question", metavar="QUESTION", help="- reads it from stdin; files of chats need none")
    parser.add_argument(
        "files",
        metavar="INPUT",
        nargs="*",
        default=[],
        help="an image, a video, a sound, a PDF, a folder to search for them, or a .jsonl file of chats",
    )
    parser.add_argument(
        "--output", metavar="FILE", type=Path, required=True, help="the JSONL file to write, or to go on with"
    )
    parser.add_argument("--overwrite", action="store_true", help="drop the rows that FILE has, and start again")
    add_answer_flags(parser)
    add_page_flags(parser)

    local = parser.add_argument_group("on this machine")
    add_model_flags(local)
    local.add_argument(
        "--batch-size", metavar="N", type=count, help="most inputs at once (default: up to 32, by size and memory)"
    )

    server = parser.add_argument_group("on a server")
    server.add_argument("--server", metavar="URL", help="vLLM or `serve`, such as http://localhost:8000/v1")
    server.add_argument("--served-model-name", metavar="NAME", help=SERVED_MODEL_HELP)
    server.add_argument("--concurrency", metavar="N", type=count, help="requests at once (default: 8)")
    server.add_argument("--timeout", metavar="SECONDS", type=amount, help="for one request (default: 600)")
    add_retries_flag(server)


def holds_chats(name: str) -> bool:
    return name.lower().endswith(CHATS_SUFFIXES)


def check_batch_flags(parser: ArgumentParser, args: Namespace) -> None:
    """A file of chats in the question's place becomes an input, and the question None."""
    is_one_name = os.path.isfile(args.question) or len(args.question.split()) == 1  # noqa: PTH113 (it may be long)
    if holds_chats(args.question) and is_one_name:
        args.files = [args.question, *args.files]
        args.question = None
        if not all(map(holds_chats, args.files)):
            parser.error("only files of chats go without a QUESTION")
    if not args.files:
        parser.error("give a QUESTION and at least one INPUT, or a .jsonl file of chats")
    if STDIN in args.files:
        parser.error("an INPUT cannot come from stdin, because a later run has to find it again")
    if str(args.output) == "-" or args.output.suffix.lower() in TABLE_SUFFIXES:
        parser.error(f"--output is a JSONL file that a later run can read, such as answers.jsonl, not {args.output}")

    if args.server is None:
        misplaced: tuple[str, ...] = SERVER_FLAGS
        complaint = "needs --server"
    else:
        misplaced = LOCAL_FLAGS
        complaint = "is for a local model, and not for --server"
    for name in misplaced:
        if getattr(args, name) is not None:
            parser.error(f"{as_flag(name)} {complaint}")
