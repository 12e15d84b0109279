"""Repeat a request that may succeed later, and stop sending to a server that stays down."""

import random
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

Result = TypeVar("Result")

DEFAULT_RETRIES = 6  # about a minute of waiting
FIRST_WAIT = 1.0  # seconds; each later wait is twice as long
LONGEST_WAIT = 60.0
LONGEST_RETRY_AFTER = 600.0
MOST_FAILURES_IN_A_ROW = 5  # of whole requests, each with its retries
DOWN_TIME = 60.0  # seconds for which a server that is down gets no request


class TransientError(OSError):
    """The same request may succeed later: the server is busy or failing, or the connection was lost."""

    def __init__(self, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.asked_wait = _seconds_from_now(retry_after)


class ServerDownError(OSError):
    """Further requests would fail too, so whoever has many to send should stop."""


class RetryPolicy:
    """One for each server, shared by all threads. `is_up` tells a bad request from a server that is gone."""

    def __init__(self, retries: int, is_up: Callable[[], bool]) -> None:
        if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries must be an integer of 0 or more, not {retries!r}.")
        self._retries = retries
        self._is_up = is_up
        self._lock = threading.Lock()
        self._failures_in_a_row = 0
        self._down_until = 0.0
        self._verdict = ""

    def run(self, send: Callable[[], Result]) -> Result:
        """A request that timed out is not repeated: it has had its time, and the server may still be working on it."""
        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(1 + self._retries),
            wait=_seconds_to_wait,
            before=lambda _: self._refuse_if_down(),
            reraise=True,
        )
        try:
            result = retrying(send)
        except (TimeoutError, TransientError) as error:
            self._note_failure(error)
            self._refuse_if_down()
            raise
        with self._lock:
            self._failures_in_a_row = 0
        return result

    def _note_failure(self, error: OSError) -> None:
        with self._lock:
            self._failures_in_a_row += 1
            failures = self._failures_in_a_row
        if failures >= MOST_FAILURES_IN_A_ROW:
            self._verdict = f"The server failed {failures} requests in a row, so no more are sent. The last: {error}"
        elif not self._is_up():
            self._verdict = f"The server is down, so no more requests are sent. The last: {error}"
        else:
            return
        self._down_until = time.monotonic() + DOWN_TIME

    def _refuse_if_down(self) -> None:
        if time.monotonic() < self._down_until:
            raise ServerDownError(self._verdict)


def _seconds_to_wait(state: RetryCallState) -> float:
    """The jitter keeps requests that failed together from coming back together."""
    doublings = min(state.attempt_number - 1, 30)
    back_off = min(FIRST_WAIT * 2.0**doublings, LONGEST_WAIT) * random.uniform(0.75, 1.25)
    error = state.outcome.exception() if state.outcome else None
    asked_wait = error.asked_wait if isinstance(error, TransientError) else 0
    return max(back_off, min(asked_wait, LONGEST_RETRY_AFTER))


def _seconds_from_now(retry_after: str | None) -> float:
    """The header holds a number of seconds or a date."""
    if retry_after is None:
        return 0
    try:
        if retry_after.strip().replace(".", "", 1).isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0
