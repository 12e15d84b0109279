"""Take pages from their files through a parser, and mark what went wrong with each."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from PIL import Image

from nemotron_h_vl.client.retries import ServerDownError
from nemotron_h_vl.documents.document import Page
from nemotron_h_vl.documents.ink import has_ink, is_blank
from nemotron_h_vl.documents.loops import without_loop
from nemotron_h_vl.documents.page_files import PageFile, RenderedPage
from nemotron_h_vl.documents.second_pass import crop_boxes, with_crops

# What one page can cause. A GPU that runs out of memory raises a RuntimeError.
PAGE_ERRORS = (MemoryError, OSError, RuntimeError, ValueError)
NO_ANSWER = "The page is not blank, but the model read nothing on it."


class Transcript(NamedTuple):
    text: str
    cut_off: bool  # at the length limit, or in a loop


class Transcriber(Protocol):
    _concurrency: int
    _second_pass: bool
    _stop_loops: bool

    def _transcribe(self, page: RenderedPage) -> Transcript: ...


class PageTask(NamedTuple):
    file: PageFile
    number: int
    first_pass: Page | None = None  # with one, the task is the second pass


class ParsedPage(NamedTuple):
    file: PageFile
    page: Page
    is_final: bool  # or its second pass follows
    is_second_pass: bool


Result = tuple[PageTask, Page]


def parse_pages(parser: Transcriber, tasks: Iterable[PageTask]) -> Iterator[ParsedPage]:
    """In the order of finishing. A page is decoded only when there is room for it, which bounds the memory.

    Raises ServerDownError, once the pages that were under way have ended.
    """
    waiting = deque(tasks)

    def run(task: PageTask) -> Result:
        return task, _parse_task(parser, task)

    if parser._concurrency > 1:
        results = _run_in_threads(run, waiting, parser._concurrency)
    else:
        results = _run_in_turn(run, waiting)
    for task, page in results:
        is_second_pass = task.first_pass is not None
        is_final = is_second_pass or not (parser._second_pass and crop_boxes(page))
        if not is_final:
            waiting.appendleft(task._replace(first_pass=page))
        yield ParsedPage(task.file, page, is_final, is_second_pass)


def failed_page(number: int, error: BaseException) -> Page:
    if isinstance(error, MemoryError) and not str(error):
        return Page(number=number, error="The memory ran out. Close other programs, or lower the dpi.")
    return Page(number=number, error=str(error) or type(error).__name__)


def _run_in_turn(run: Callable[[PageTask], Result], waiting: deque[PageTask]) -> Iterator[Result]:
    while waiting:
        yield run(waiting.popleft())


def _run_in_threads(run: Callable[[PageTask], Result], waiting: deque[PageTask], threads: int) -> Iterator[Result]:
    """Not with an executor: Python waits for its threads at exit, so Ctrl-C would hang until the server answers."""
    finished: SimpleQueue[Result | BaseException] = SimpleQueue()

    def work(task: PageTask) -> None:
        try:
            finished.put(run(task))
        except BaseException as error:
            finished.put(error)

    running = 0
    failure = None
    while running or (waiting and not failure):
        while waiting and not failure and running < threads:
            threading.Thread(target=work, args=(waiting.popleft(),), daemon=True).start()
            running += 1
        result = finished.get()
        running -= 1
        if isinstance(result, BaseException):
            failure = result
        else:
            yield result
    if failure:
        raise failure


def _parse_task(parser: Transcriber, task: PageTask) -> Page:
    try:
        rendered = task.file.read(task.number)
        if task.first_pass is None:
            return _read_page(parser, rendered, task.number)
        return _read_crops(parser, rendered, task.first_pass)
    except ServerDownError:
        raise
    except PAGE_ERRORS as error:
        return failed_page(task.number, error)


def _read_crops(parser: Transcriber, rendered: RenderedPage, page: Page) -> Page:
    readings = {}
    for index, box in crop_boxes(page).items():
        crop = replace(rendered, image=rendered.image.crop(box))
        readings[index] = _read_page(parser, crop, page.number)
    return with_crops(page, readings)


def _read_page(parser: Transcriber, rendered: RenderedPage, number: int) -> Page:
    image = rendered.image
    text, cut_off = Transcript("", cut_off=False) if is_blank(image) else parser._transcribe(rendered)
    before_loop = without_loop(text) if cut_off and parser._stop_loops else None
    looped = before_loop is not None
    output = text if before_loop is None else before_loop
    page = Page.from_output(output, image.width, image.height, number=number, dpi=rendered.dpi, cut_off=cut_off)
    warnings = (*rendered.warnings, NO_ANSWER) if _is_unanswered(page, image) else rendered.warnings
    return replace(page, looped=looped, warnings=warnings)


def _is_unanswered(page: Page, image: Image.Image) -> bool:
    return not page.blocks and not page.cut_off and has_ink(image)
