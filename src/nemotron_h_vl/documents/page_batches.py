"""Read pages in batches, while threads draw the next ones. The model stays in the caller's thread."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

# PDFium draws one page at a time. Scaling and normalising take about twice as long, and can run side by side.
THREADS = 4

Task = TypeVar("Task")
Prepared = TypeVar("Prepared")
Answer = TypeVar("Answer")


def prepared_ahead(
    prepare: Callable[[Task], Prepared], waiting: deque[Task], batch_size: Callable[[], int]
) -> Iterator[list[Prepared]]:
    """While the caller works on a batch, the next is being prepared. The caller may add to `waiting` meanwhile."""
    pool = ThreadPoolExecutor(THREADS)
    ahead: deque[Future[Prepared]] = deque()

    def start_more() -> None:
        while waiting and len(ahead) < batch_size():
            ahead.append(pool.submit(prepare, waiting.popleft()))

    try:
        while waiting or ahead:
            start_more()
            batch = [ahead.popleft() for _ in range(min(len(ahead), batch_size()))]
            start_more()
            yield [future.result() for future in batch]
    finally:
        pool.shutdown(cancel_futures=True)


class BatchReader(Generic[Prepared, Answer]):
    """A batch that fails is tried again in halves. So an error belongs to one page, and a small GPU finds its size."""

    def __init__(
        self, read: Callable[[Sequence[Prepared]], list[Answer]], size: int, errors: tuple[type[Exception], ...]
    ) -> None:
        self.size = size
        self._read = read
        self._errors = errors

    def __call__(self, pages: Sequence[Prepared]) -> list[Answer | Exception]:
        answers: list[Answer | Exception] = []
        while len(answers) < len(pages):
            answers += self._read_or_halve(pages[len(answers) : len(answers) + self.size])
        return answers

    def _read_or_halve(self, pages: Sequence[Prepared]) -> list[Answer | Exception]:
        try:
            return list(self._read(pages))
        except self._errors as error:
            if len(pages) == 1:
                return [error.with_traceback(None)]  # whose frames would keep the tensors
            lacks_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        half = (len(pages) + 1) // 2
        if lacks_memory:
            self.size = half
            warnings.warn(
                f"There is no memory for {len(pages)} pages at once, so batches now have {half}.", stacklevel=1
            )
        return self(pages[:half]) + self(pages[half:])
