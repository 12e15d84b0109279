"""Show beside the bar of pages how far the model is within one."""

import sys
import time
from typing import NoReturn

from tqdm import tqdm

from nemotron_h_vl.documents.progress import Progress

SECONDS_ON_A_TERMINAL = 0.2
SECONDS_IN_A_LOG = 10.0  # which keeps every line


class PageProgress:
    def __init__(self, bar: "tqdm[NoReturn]") -> None:
        self._bar = bar
        self._interval = SECONDS_ON_A_TERMINAL if sys.stderr.isatty() else SECONDS_IN_A_LOG
        self._shown_at = 0.0
        self._stage: str | None = None

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.stage != self._stage or now - self._shown_at >= self._interval:
            self._bar.set_postfix_str(str(progress))
            self._shown_at = now
            self._stage = progress.stage
