"""Flags that several subcommands take. Nothing here imports torch, so that --help is quick."""

from argparse import ArgumentParser, _ActionsContainer
from collections.abc import Sequence

from nemotron_h_vl.cli.flag_values import amount, count, count_from_zero, device
from nemotron_h_vl.cli.output import as_flag
from nemotron_h_vl.media.limits import Limits

DTYPES = ("bfloat16", "float16", "float32")
SERVED_MODEL_HELP = "needed if the server has several models"
LIMIT_FLAGS = {
    "max_image_pixels": (count, "pixels of an image or a frame"),
    "max_total_tiles": (count, "tiles and frames in all"),
    "max_prompt_tokens": (count, "tokens before pruning"),
    "max_audio_seconds": (amount, "seconds of sound in all"),
    "max_download_bytes": (count, "size of a file from a URL"),
    "download_timeout": (amount, "seconds for a file from a URL"),
}


def add_revision_flag(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--revision", metavar="NAME", help="a branch, tag or commit of the model's repo (default: main)"
    )


def add_device_flags(parser: _ActionsContainer, default_dtype: str = "the model's") -> None:
    parser.add_argument(
        "--device", type=device, help="cpu, cuda for all GPUs, cuda:N, or mps for Apple's (default: the best there is)"
    )
    parser.add_argument("--dtype", choices=DTYPES, help=f"(default: {default_dtype})")


def add_limit_flags(parser: ArgumentParser, without: Sequence[str] = ()) -> None:
    limits = parser.add_argument_group("limits")
    for name, (convert, text) in LIMIT_FLAGS.items():
        if name not in without:
            default = getattr(Limits, name)
            limits.add_argument(as_flag(name), metavar="N", type=convert, help=f"{text} (default: {default:,.0f})")


def add_retries_flag(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--retries", metavar="N", type=count_from_zero, help="after a 429, a 5xx or a lost connection (default: 6)"
    )
