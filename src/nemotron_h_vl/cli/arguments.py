"""The subcommands and their flags. Nothing here imports torch, which takes seconds, so that --help is quick."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from nemotron_h_vl.checkpoints.published import NANO
from nemotron_h_vl.cli.answer_flags import (
    MODEL_HELP,
    add_answer_flags,
    add_model_flags,
    add_page_flags,
    add_printing_flags,
)
from nemotron_h_vl.cli.batch_flags import add_batch_arguments, check_batch_flags
from nemotron_h_vl.cli.flag_values import amount, count, rate, tolerance
from nemotron_h_vl.cli.output import as_flag
from nemotron_h_vl.cli.parse_flags import add_parse_arguments, check_parse_flags
from nemotron_h_vl.cli.preflight import STDIN
from nemotron_h_vl.cli.serve_flags import add_serve_arguments, check_serve_flags
from nemotron_h_vl.cli.shared_flags import (
    LIMIT_FLAGS,
    SERVED_MODEL_HELP,
    add_device_flags,
    add_limit_flags,
    add_revision_flag,
)
from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits

Options = dict[str, Any]  # keyword arguments for a processor

DEFAULT_MODEL = NANO
FILE_HELP = "an image, a video, a folder of frames or, for Omni, a sound; a path or a URL"
WITH_DEFAULT = " (default: %(default)s)"

# The flags that go to the processor, under the names of its options.
MEDIA_FLAGS = {
    "max_num_tiles": (count, "most tiles for one image (default: the model's)"),
    "max_num_patches": (count, "for Omni and Super VL: most patches for one image (default: the model's)"),
    "fps": (amount, "frames to take from each second of a video (default: 2)"),
    "num_frames": (count, "frames to take from a whole video, instead of --fps"),
    "max_frames": (count, f"most frames from one video (default: {Limits.max_frames})"),
}
# A checkpoint may have been saved for a server, which must not open a stranger's paths. A command's are the user's own.
OWN_FILES = {"allow_paths_and_urls": True}


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)
    if rest:  # argparse loses files that follow a flag
        has_unknown_flag = any(word.startswith("-") and word != STDIN for word in rest)
        if has_unknown_flag or not hasattr(args, "files"):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        args.files = [*args.files, *rest]
    if args.command == "serve":
        check_serve_flags(parser, args)
    if args.command == "parse":
        check_parse_flags(parser, args)
    if args.command == "batch":
        check_batch_flags(parser, args)
    if args.command == "ask" and [args.question, *args.files].count(STDIN) > 1:
        parser.error("stdin holds one thing, so give - only once")
    if args.command == "chat" and STDIN in args.files:
        parser.error("chat reads its messages from stdin, so a file cannot come from there")
    if args.command in ("ask", "chat", "batch", "serve", "tiles") and args.revision and not args.model:
        parser.error("--revision needs --model")
    return args


def given(args: Namespace, *names: str) -> Options:
    """Those of these flags that the user passed, which leaves the others to the defaults of whatever gets them."""
    values = {name: getattr(args, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def processor_options(args: Namespace) -> Options:
    return given(args, *MEDIA_FLAGS, "use_audio_in_video", *LIMIT_FLAGS)


def only_limits(options: Options) -> Options:
    return {name: value for name, value in options.items() if name in LIMIT_NAMES}


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="nemotron-h-vl", description="Run NVIDIA's Nemotron Nano 2 VL and Parse.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> ArgumentParser:
        sentence = summary[0].upper() + summary[1:] + "."
        return commands.add_parser(name, help=summary, description=sentence)

    _add_ask_arguments(add_command("ask", "answer a question about images, videos and PDFs"))
    _add_chat_arguments(add_command("chat", "hold a conversation, and attach files along the way"))
    _add_batch_arguments(add_command("batch", "ask one question of many files, or answer a file of chats"))
    _add_tiles_arguments(add_command("tiles", "show the tiles and tokens that an image or a video becomes"))
    add_parse_arguments(add_command("parse", "turn PDFs and images into Markdown, HTML, JSON or CSV"))
    _add_serve_arguments(add_command("serve", "answer OpenAI clients over HTTP, one request at a time"))
    _add_export_arguments(add_command("export", "write a checkpoint with this code, for transformers and vLLM"))
    _add_reference_arguments(add_command("reference", "record greedy tokens and log-probabilities for a file of cases"))
    _add_compare_arguments(add_command("compare", "check a recorded reference against an OpenAI-compatible server"))
    add_command("info", "show versions, the device and the kernels in use")
    return parser


def _version() -> str:
    try:
        return metadata.version("nemotron-h-vl")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _add_ask_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("question", metavar="QUESTION", help="- reads it from stdin")
    parser.add_argument("files", metavar="FILE", nargs="*", default=[], help=f"a PDF, {FILE_HELP}, or - for stdin")
    _add_conversation_flags(parser)


def _add_chat_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="*", default=[], help=f"a PDF, {FILE_HELP}")
    parser.add_argument("--resume", metavar="FILE", type=Path, help="go on from a chat that /save wrote")
    _add_conversation_flags(parser)


def _add_conversation_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_answer_flags(parser)
    add_printing_flags(parser)
    add_page_flags(parser)
    _add_media_flags(parser)
    add_limit_flags(parser)


def _add_batch_arguments(parser: ArgumentParser) -> None:
    add_batch_arguments(parser)
    _add_media_flags(parser)
    add_limit_flags(parser)


def _add_tiles_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=FILE_HELP)
    parser.add_argument(
        "--output", metavar="PICTURE", type=Path, help="draw the grid, or a video's frames, to this file"
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help=MODEL_HELP + "; with --output, shades the tokens that pruning drops (default: the 12B model's sizes)",
    )
    add_revision_flag(parser)
    _add_media_flags(parser, is_for_omni=False)
    add_limit_flags(parser, without=["max_prompt_tokens", "max_audio_seconds"])


def _add_serve_arguments(parser: ArgumentParser) -> None:
    add_serve_arguments(parser)
    _add_media_flags(parser)
    add_limit_flags(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=MODEL_HELP)
    parser.add_argument("destination", metavar="DEST", type=Path, help="the folder to write")
    add_revision_flag(parser)
    parser.add_argument("--adapter", metavar="NAME_OR_FOLDER", help="a LoRA adapter to merge into the weights")
    parser.add_argument(
        "--quantize", choices=("fp8", "nvfp4"), type=str.lower, help="pack the language model's matrices"
    )
    parser.add_argument("--for-vllm", action="store_true", help="save the model and processor to behave as vLLM does")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the checkpoint in DEST, and keep its other files"
    )


def _add_reference_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cases", metavar="CASES", type=Path, help='a JSONL file, with {"messages": [...]} on each line')
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="the JSONL file to write")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", default=DEFAULT_MODEL, help=MODEL_HELP + WITH_DEFAULT)
    add_revision_flag(parser)
    add_device_flags(parser)
    parser.add_argument("--for-vllm", action="store_true", help="behave as vLLM does")
    parser.add_argument("--max-new-tokens", metavar="N", type=count, default=128, help="longest answer" + WITH_DEFAULT)
    parser.add_argument("--top-logprobs", metavar="N", type=count, default=5, help="tokens per step" + WITH_DEFAULT)
    parser.add_argument("--overwrite", action="store_true", help="replace OUTPUT")
    _add_media_flags(parser)
    add_limit_flags(parser)


def _add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", metavar="REFERENCE", type=Path, help="a file that `reference` wrote")
    parser.add_argument("url", metavar="URL", help="the server, such as http://localhost:8000/v1")
    parser.add_argument(
        "--tolerance",
        metavar="GAP",
        type=tolerance,
        default=0.5,
        help="largest difference in a log-probability; inf leaves only the rule for tokens" + WITH_DEFAULT,
    )
    parser.add_argument("--served-model-name", metavar="NAME", help=SERVED_MODEL_HELP)
    parser.add_argument("--timeout", metavar="SECONDS", type=amount, default=600, help="for one case" + WITH_DEFAULT)


def _add_media_flags(parser: ArgumentParser, is_for_omni: bool = True) -> None:
    media = parser.add_argument_group("images and videos")
    sampling = media.add_mutually_exclusive_group()
    for name, (convert, text) in MEDIA_FLAGS.items():
        group = sampling if name in ("fps", "num_frames") else media
        if is_for_omni or name != "max_num_patches":
            group.add_argument(as_flag(name), metavar="N", type=convert, help=text)
    if is_for_omni:
        media.add_argument(
            "--use-audio-in-video", action="store_true", default=None, help="for Omni: hear each video too"
        )
    media.add_argument(
        "--video-pruning-rate",
        metavar="RATE",
        type=rate,
        help="share of a video's tokens to drop (default: the model's)",
    )
