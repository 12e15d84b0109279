"""Parse the command line, and turn failures that a user can fix into short messages."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from nemotron_h_vl.cli.output import USER_ERRORS, report_error, reporting
from nemotron_h_vl.media.limits import Limits

DEFAULT_MODEL = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"
DEFAULT_PARSE_MODEL = "nvidia/Nemotron-3.5-Parse"
MODEL_HELP = "a repo id, a folder, or 'demo' for the toy model in this package"
FILE_HELP = "an image, a video or a folder of frames; a path or a URL"
WITH_DEFAULT = " (default: %(default)s)"


def number(convert: Callable[[str], float], is_valid: Callable[[float], bool], rule: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {rule}, not {text!r}")

    return parse


COUNT = number(int, lambda value: value >= 1, "an integer of 1 or more")
AMOUNT = number(float, lambda value: 0 < value < math.inf, "a number above 0")
RATE = number(float, lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")
GAP = number(float, lambda value: value >= 0, "a number of 0 or more")

# The flags that go to the processor, under the names of its options.
MEDIA_FLAGS = {
    "max_num_tiles": (COUNT, "most tiles for one image (default: the model's)"),
    "fps": (AMOUNT, "frames to take from each second of a video (default: 2)"),
    "num_frames": (COUNT, "frames to take from a whole video, instead of --fps"),
    "max_frames": (COUNT, f"most frames from one video (default: {Limits.max_frames})"),
}
LIMIT_FLAGS = {
    "max_image_pixels": (COUNT, "pixels of an image or a frame"),
    "max_total_tiles": (COUNT, "tiles and frames in all"),
    "max_prompt_tokens": (COUNT, "tokens before pruning"),
    "max_download_bytes": (COUNT, "size of a file from a URL"),
    "download_timeout": (AMOUNT, "seconds for a file from a URL"),
}

# The flags of `parse` that hold only without --server, and only with it.
LOCAL_FLAGS = ("model", "dtype", "mtp", "break_loops")
SERVER_FLAGS = ("served_model_name", "concurrency", "timeout")


def page_ranges(text: str) -> list[tuple[int, int | None]]:
    """The first and last page of each range. One that runs to the end has no last."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9]\d*)(-([1-9]\d*)?)?", part.strip())
        if not found or int(found[3] or found[1]) < int(found[1]):
            raise argparse.ArgumentTypeError(f"must be pages from 1 and rising ranges, such as 1,4-6,9-, not {text!r}")
        ranges.append((int(found[1]), None if found[2] == "-" else int(found[3] or found[1])))
    return ranges


def add_limit_flags(parser: argparse.ArgumentParser, *left_out: str) -> None:
    limits = parser.add_argument_group("limits")
    for name, (kind, text) in LIMIT_FLAGS.items():
        if name not in left_out:
            default = f" (default: {getattr(Limits, name):,.0f})"
            limits.add_argument("--" + name.replace("_", "-"), metavar="N", type=kind, help=text + default)


def add_media_flags(parser: argparse.ArgumentParser, has_prompt: bool = True) -> None:
    media = parser.add_argument_group("images and videos")
    sampling = media.add_mutually_exclusive_group()
    for name, (kind, text) in MEDIA_FLAGS.items():
        group = sampling if name in ("fps", "num_frames") else media
        group.add_argument("--" + name.replace("_", "-"), metavar="N", type=kind, help=text)
    text = "share of a video's tokens to drop (default: the model's)"
    media.add_argument("--video-pruning-rate", metavar="RATE", type=RATE, help=text)
    add_limit_flags(parser, *(() if has_prompt else ("max_prompt_tokens",)))


def add_parse_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a PDF, a TIFF or an image; a path or a URL")
    text = "where to write (default: the working directory)"
    parser.add_argument("--output", metavar="FOLDER", type=Path, default=Path(), help=text)
    text = "repeat it for several; csv writes the tables (default: markdown)"
    parser.add_argument("--format", choices=("markdown", "html", "json", "csv"), action="append", help=text)
    parser.add_argument("--draw", action="store_true", help="also save each page with its boxes")
    parser.add_argument("--pages", type=page_ranges, help="such as 1,4-6,9- (default: all)")
    parser.add_argument("--dpi", metavar="N", type=AMOUNT, help="resolution of a PDF's pages (default: 150)")
    parser.add_argument("--max-new-tokens", metavar="N", type=COUNT, help="for one page (default: the model's)")
    parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    local, server = parser.add_argument_group("on this machine"), parser.add_argument_group("on a vLLM server")
    text = f"a repo id or a folder (default: {DEFAULT_PARSE_MODEL})"
    local.add_argument("--model", metavar="NAME_OR_FOLDER", help=text)
    local.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: chosen for the device)")
    text = "draft tokens with the model's MTP head (default: where that is faster)"
    local.add_argument("--mtp", action=argparse.BooleanOptionalAction, help=text)
    local.add_argument("--break-loops", action="store_true", default=None, help="end a block that repeats itself")
    server.add_argument("--server", metavar="URL", help="such as http://localhost:8000/v1")
    server.add_argument("--served-model-name", metavar="NAME", help="needed if the server has several models")
    server.add_argument("--concurrency", metavar="N", type=COUNT, help="pages at once (default: 8)")
    server.add_argument("--timeout", metavar="SECONDS", type=AMOUNT, help="for one page (default: 600)")
    add_limit_flags(parser, "max_total_tiles", "max_prompt_tokens")


def check_parse_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    is_local = args.server is None
    for name in SERVER_FLAGS if is_local else LOCAL_FLAGS:
        if (value := getattr(args, name)) is not None:
            flag = ("--no-" if value is False else "--") + name.replace("_", "-")
            parser.error(f"{flag} needs --server" if is_local else f"{flag} is for a local model, and not for --server")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=MODEL_HELP)
    parser.add_argument("destination", metavar="DEST", type=Path, help="the folder to write")
    parser.add_argument("--adapter", metavar="NAME_OR_FOLDER", help="a LoRA adapter to merge into the weights")
    parser.add_argument("--for-vllm", action="store_true", help="save the model and processor to behave as vLLM does")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at DEST")


def add_reference_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", metavar="CASES", type=Path, help='a JSONL file, with {"messages": [...]} on each line')
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the JSONL file to write")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", default=DEFAULT_MODEL, help=MODEL_HELP + WITH_DEFAULT)
    parser.add_argument("--for-vllm", action="store_true", help="behave as vLLM does")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: the model's)")
    parser.add_argument("--max-new-tokens", metavar="N", type=COUNT, default=128, help="longest answer" + WITH_DEFAULT)
    parser.add_argument("--top-logprobs", metavar="N", type=COUNT, default=5, help="tokens per step" + WITH_DEFAULT)
    parser.add_argument("--overwrite", action="store_true", help="replace OUTPUT")
    add_media_flags(parser)


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", metavar="REFERENCE", type=Path, help="a file that `reference` wrote")
    parser.add_argument("url", metavar="URL", help="the server, such as http://localhost:8000/v1")
    text = "largest difference in a log-probability; inf leaves only the rule for tokens" + WITH_DEFAULT
    parser.add_argument("--tolerance", metavar="GAP", type=GAP, default=0.5, help=text)
    parser.add_argument("--served-model-name", metavar="NAME", help="needed if the server has several models")
    parser.add_argument("--timeout", metavar="SECONDS", type=AMOUNT, default=600, help="for one case" + WITH_DEFAULT)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemotron-h-vl", description="Run NVIDIA's Nemotron Nano 2 VL and Parse.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")

    ask = add_command("ask", "answer a question about images and videos")
    ask.add_argument("question", metavar="QUESTION")
    chat = add_command("chat", "hold a conversation, and attach files along the way")
    for command in (ask, chat):
        command.add_argument("files", metavar="FILE", nargs="*", default=[], help=FILE_HELP)
        command.add_argument("--model", metavar="NAME_OR_FOLDER", default=DEFAULT_MODEL, help=MODEL_HELP + WITH_DEFAULT)
        text = "longest answer (default: 1024, or 16384 with reasoning)"
        command.add_argument("--max-new-tokens", metavar="N", type=COUNT, help=text)
        command.add_argument("--think", action="store_true", help="reason before answering")
        add_media_flags(command)

    tiles = add_command("tiles", "show the tiles and tokens that an image or a video becomes")
    tiles.add_argument("file", metavar="FILE", help=FILE_HELP)
    tiles.add_argument(
        "--output", metavar="PICTURE", type=Path, help="draw the grid, or a video's frames, to this file"
    )
    text = MODEL_HELP + "; with --output, shades the tokens that pruning drops (default: the 12B model's sizes)"
    tiles.add_argument("--model", metavar="NAME_OR_FOLDER", help=text)
    add_media_flags(tiles, has_prompt=False)

    add_parse_arguments(add_command("parse", "turn PDFs and images into Markdown, HTML, JSON or CSV"))
    add_export_arguments(add_command("export", "write a checkpoint with this code, for transformers and vLLM"))
    add_reference_arguments(add_command("reference", "record greedy tokens and log-probabilities for a file of cases"))
    add_compare_arguments(add_command("compare", "check a recorded reference against an OpenAI-compatible server"))
    add_command("info", "show versions, the device and the kernels in use")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)
    # argparse loses files that follow a flag.
    if rest and (not hasattr(args, "files") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.files = [*getattr(args, "files", ()), *rest]
    if args.command == "parse":
        check_parse_flags(parser, args)
    options = {name: value for name in (*MEDIA_FLAGS, *LIMIT_FLAGS) if (value := getattr(args, name, None))}
    try:
        # Imported late, because torch takes seconds to import and --help should not.
        with reporting():
            import_module(f".{args.command}", __package__).run(args, options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough; keep Python from flushing to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        report_error(error)
        return 1
    return 0
