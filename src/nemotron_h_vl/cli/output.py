"""What goes to stderr: progress, and failures that a user can fix."""

import re
import sys

from jinja2 import TemplateError
from tqdm import tqdm

from nemotron_h_vl.media.limits import LIMIT_NAMES

USER_ERRORS = (MemoryError, OSError, TemplateError, ValueError)
OPTION_NAMES = (*LIMIT_NAMES, "num_frames", "video_pruning_rate", "served_model_name")
# A name within a file's name is left alone.
OPTION_NAME = re.compile(rf"(?<!\S)({'|'.join(OPTION_NAMES)})(?=[.,]?(\s|$))")


def report(message: str) -> None:
    with tqdm.external_write_mode(sys.stderr):  # above a progress bar, if there is one
        print(message, file=sys.stderr, flush=True)


def report_warning(message: object, *_where: object, **_more: object) -> None:
    report(f"nemotron-h-vl: warning: {message}")


def report_error(error: BaseException | str) -> None:
    """With the library's options under their names as flags."""
    report("nemotron-h-vl: " + OPTION_NAME.sub(lambda name: "--" + name[0].replace("_", "-"), str(error)))
