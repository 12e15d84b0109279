"""What goes to stderr: progress, and failures that a user can fix."""

import re
import sys

from jinja2 import TemplateError

from ..media_limits import LIMIT_NAMES

USER_ERRORS = (MemoryError, OSError, TemplateError, ValueError)
# A name within a file's name is left alone.
OPTION_NAME = re.compile(rf"(?<!\S)({'|'.join((*LIMIT_NAMES, 'num_frames', 'video_pruning_rate'))})(?=[.,]?(\s|$))")


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def report_warning(message: object, *_where: object, **_more: object) -> None:
    report(f"nemotron-h-vl: warning: {message}")


def report_error(error: BaseException) -> None:
    """With the library's options under their names as flags."""
    report("nemotron-h-vl: " + OPTION_NAME.sub(lambda name: "--" + name[0].replace("_", "-"), str(error)))
