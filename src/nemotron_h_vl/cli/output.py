"""What goes to stderr: progress, and failures that a user can fix."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from jinja2 import TemplateError
from tqdm import tqdm

from nemotron_h_vl.checkpoints.exhaustion import NotEnoughMemoryError, is_out_of_memory
from nemotron_h_vl.checkpoints.staging import NO_SPACE
from nemotron_h_vl.media.limits import LIMIT_NAMES

USER_ERRORS = (MemoryError, OSError, TemplateError, ValueError)
OUT_OF_MEMORY = "The memory ran out. Close other programs, give less input at once, or use a machine with more."
OPTION_NAMES = (*LIMIT_NAMES, "max_num_patches", "num_frames", "video_pruning_rate", "served_model_name")
# Only as a word of its own, so that a file's name is left alone.
OPTION_NAME = re.compile(rf"(?<!\S)({'|'.join(OPTION_NAMES)})(?=[.,]?(\s|$))")
# What a Python caller passes as overwrite=True or device='cpu'.
KEYWORD = re.compile(r"(?<!\S)(device|for_vllm|overwrite|quantize|revision)=(?:True|'([^']*)')")


def as_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def report(message: str) -> None:
    with tqdm.external_write_mode(sys.stderr):  # above a progress bar, if there is one
        print(message, file=sys.stderr, flush=True)


def report_warning(message: object, *_location: object, **_more: object) -> None:
    """Has the signature of `warnings.showwarning`."""
    report(f"nemotron-h-vl: warning: {message}")


def describe(error: BaseException | str) -> str:
    if isinstance(error, str):
        return error
    if is_out_of_memory(error) and not isinstance(error, NotEnoughMemoryError):
        return OUT_OF_MEMORY
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return f"The disk is full ({error}). Free some space, or write elsewhere."
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def describe_with_flags(error: BaseException | str) -> str:
    """With the library's options under their names as flags."""
    message = OPTION_NAME.sub(lambda option: as_flag(option[0]), describe(error))
    return KEYWORD.sub(lambda keyword: f"{as_flag(keyword[1])} {keyword[2] or ''}".rstrip(), message)


def report_error(error: BaseException | str) -> None:
    report(f"nemotron-h-vl: {describe_with_flags(error)}")


def write_any_character() -> None:
    """On Windows, a pipe or a file gets the code page, which lacks most characters. A user's own choice is kept."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_settled = sys.stdout.isatty() or "PYTHONIOENCODING" in os.environ
        sys.stdout.reconfigure(encoding=None if is_settled else "utf-8", errors="backslashreplace")


class ReportHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Within the block, warnings and the progress of loading a checkpoint are printed as plain lines."""
    logger = logging.getLogger("nemotron_h_vl.checkpoints")
    level = logger.level
    propagate = logger.propagate
    handler = ReportHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False  # or a handler that some library gave the root logger would print each line again
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = report_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
        logger.setLevel(level)
