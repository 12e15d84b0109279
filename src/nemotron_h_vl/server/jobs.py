"""A bounded queue between the event loop, which talks to clients, and the one thread that runs the model."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import TypeAlias

from nemotron_h_vl.server.errors import ApiError, as_api_error
from nemotron_h_vl.server.pieces import Listener, Piece

Work: TypeAlias = Callable[[Listener], None]

WAKE_SECONDS = 0.5  # on Windows, Ctrl-C does not interrupt a wait


class CancelledJobError(Exception):
    pass


class Job:
    """Made on the event loop, which reads `pieces`. Any thread may call the rest."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Piece | ApiError | None] = asyncio.Queue()
        self._has_ended = False

    def send(self, piece: Piece) -> None:
        self.check()
        self._loop.call_soon_threadsafe(self._events.put_nowait, piece)

    def check(self) -> None:
        if self._has_ended:
            raise CancelledJobError

    def end(self, error: ApiError | None) -> None:
        self._has_ended = True
        self._loop.call_soon_threadsafe(self._events.put_nowait, error)

    async def pieces(self) -> AsyncIterator[Piece]:
        while True:
            event = await self._events.get()
            if event is None:
                return
            if isinstance(event, ApiError):
                raise as_api_error(event)
            yield event


class JobQueue:
    """First come, first served."""

    def __init__(self, max_waiting: int) -> None:
        self.max_waiting = max_waiting
        self.jobs: list[Job] = []  # the first is running
        self._changed = threading.Condition()
        self._is_closed = False

    def check_room(self) -> None:
        if self._is_closed:
            raise _shutting_down()
        if len(self.jobs) > self.max_waiting:
            message = f"The server is busy, and its queue of {self.max_waiting} is full. Try again later."
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message, code="queue_full")

    def add(self, work: Work) -> Job:
        with self._changed:
            self.check_room()
            job = Job(work)
            self.jobs.append(job)
            self._changed.notify()
        return job

    def end(self, job: Job, error: ApiError | None = None) -> None:
        """Its place is free at once. If it is running, it stops at its next `check`."""
        with self._changed:
            if job in self.jobs:
                self.jobs.remove(job)
                job.end(error)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for job in list(self.jobs):
                self.end(job, _shutting_down())
            self._changed.notify()

    def run(self) -> None:
        """Until the queue is closed."""
        while not self._is_closed:
            self._run_next()

    def _run_next(self) -> None:
        with self._changed:
            if not self.jobs:
                self._changed.wait(WAKE_SECONDS)
                return
            job = self.jobs[0]
        try:
            job.work(job)
        except CancelledJobError:
            pass
        except Exception as error:
            self.end(job, as_api_error(error))
        else:
            self.end(job)


def _shutting_down() -> ApiError:
    return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")
