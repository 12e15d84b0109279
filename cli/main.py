"""Parse the command line, and turn failures that a user can fix into short messages."""

import argparse
import os
import sys
from collections.abc import Sequence

DEFAULT_MODEL = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of 1 or more, not {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemotron-h-vl", description="Run NVIDIA's Nemotron Nano 2 VL.")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "answer a question about images"
    ask = commands.add_parser("ask", help=summary, description=summary.capitalize() + ".")
    ask.add_argument("question", metavar="QUESTION")
    ask.add_argument("files", metavar="FILE", nargs="*", help="an image's path or URL")
    ask.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        default=DEFAULT_MODEL,
        help="a repo id, a folder, or 'demo' for the toy model in this package (default: %(default)s)",
    )
    ask.add_argument(
        "--max-num-tiles", metavar="N", type=positive_integer, help="most tiles per image (default: the model's)"
    )
    ask.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=positive_integer,
        help="longest answer (default: 1024, or 16384 with --think)",
    )
    ask.add_argument("--think", action="store_true", help="reason before answering")

    commands.add_parser("info", help="show versions, the device and the kernels in use")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        # Imported late, because torch takes seconds to import and --help should not.
        if args.command == "ask":
            from .ask import ask

            ask(args.question, args.files, args.model, args.max_num_tiles, args.max_new_tokens, args.think)
        else:
            from .info import info

            info()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough; keep Python from flushing to it at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, NotImplementedError, OSError, ValueError) as error:
        print(f"nemotron-h-vl: {error}", file=sys.stderr)
        return 1
    return 0
