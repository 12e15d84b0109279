"""Work in threads, on no more items at once than a stated bound."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(
    items: Iterable[Item], size_of: Callable[[Item], int], most_size: int, most_items: int
) -> Generator[Item, None, None]:
    """The same items in order. A thread makes the next ones, and pauses once those that wait reach either bound."""
    ready: deque[tuple[Item, int]] = deque()
    changed = threading.Condition()
    end: Future[None] = Future()
    is_closed = False

    def may_go_on() -> bool:
        return is_closed or (len(ready) < most_items and sum(size for _, size in ready) < most_size)

    def make() -> None:
        try:
            for item in items:
                with changed:
                    ready.append((item, size_of(item)))
                    changed.notify()
                    changed.wait_for(may_go_on)
                if is_closed:
                    break
            end.set_result(None)
        except BaseException as error:
            end.set_exception(error)
        with changed:
            changed.notify()

    thread = threading.Thread(target=make, daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: ready or end.done())
                if not ready:
                    return end.result()
                item, _ = ready.popleft()
                changed.notify()
            yield item
    finally:
        with changed:
            is_closed = True
            changed.notify()
        thread.join()  # Python may abort if it exits while a thread is inside torch


def map_unordered(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """In the order of finishing. After an error no more work starts, and what has started is given out first.

    Not with an executor: Python waits for its threads at exit, so Ctrl-C would hang until a server answers.
    """
    finished: SimpleQueue[Result | BaseException] = SimpleQueue()

    def run(item: Item) -> None:
        try:
            finished.put(work(item))
        except BaseException as error:
            finished.put(error)

    remaining = deque(items)
    running = 0
    failure = None
    while remaining or running:
        if remaining and running < threads:
            threading.Thread(target=run, args=(remaining.popleft(),), daemon=True).start()
            running += 1
            continue
        outcome = finished.get()
        running -= 1
        if isinstance(outcome, BaseException):
            failure = failure or outcome
            remaining.clear()
        else:
            yield outcome
    if failure:
        raise failure
