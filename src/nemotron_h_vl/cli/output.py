"""What goes to stderr: progress, and failures that a user can fix."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from jinja2 import TemplateError
from tqdm import tqdm

from nemotron_h_vl.media.limits import LIMIT_NAMES

USER_ERRORS = (MemoryError, OSError, TemplateError, ValueError)
OPTION_NAMES = (*LIMIT_NAMES, "num_frames", "video_pruning_rate", "served_model_name")
# Only as a word of its own, so that a file's name is left alone.
OPTION_NAME = re.compile(rf"(?<!\S)({'|'.join(OPTION_NAMES)})(?=[.,]?(\s|$))")


def as_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def report(message: str) -> None:
    with tqdm.external_write_mode(sys.stderr):  # above a progress bar, if there is one
        print(message, file=sys.stderr, flush=True)


def report_warning(message: object, *_location: object, **_more: object) -> None:
    """Has the signature of `warnings.showwarning`."""
    report(f"nemotron-h-vl: warning: {message}")


def report_error(error: BaseException | str) -> None:
    """With the library's options under their names as flags."""
    message = OPTION_NAME.sub(lambda option: as_flag(option[0]), str(error))
    report(f"nemotron-h-vl: {message}")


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
