"""Take pages from their files through a parser, and mark what went wrong with each."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from PIL import Image

from nemotron_h_vl.client.retries import ServerDownError
from nemotron_h_vl.documents.document import Page
from nemotron_h_vl.documents.ink import has_ink, is_blank
from nemotron_h_vl.documents.loops import without_loop
from nemotron_h_vl.documents.page_batches import BatchReader, prepared_ahead
from nemotron_h_vl.documents.page_files import PageFile, RenderedPage
from nemotron_h_vl.documents.second_pass import crop_boxes, with_crops

# What one page can cause. A GPU that runs out of memory raises a RuntimeError.
PAGE_ERRORS = (MemoryError, OSError, RuntimeError, ValueError)
NO_ANSWER = "The page is not blank, but the model read nothing on it."
NO_SECOND_PASS = "The second pass failed, so the tables and charts are as they were first read:"


class Transcript(NamedTuple):
    text: str
    cut_off: bool  # at the length limit, or in a loop


class Transcriber(Protocol):
    _concurrency: int
    _second_pass: bool
    _stop_loops: bool
    _batches: BatchReader[Any, Transcript] | None  # takes what `_prepare` gives

    def _transcribe(self, page: RenderedPage) -> Transcript: ...

    def _prepare(self, page: RenderedPage) -> object: ...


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
# What a task shows the model: the whole page, or in the second pass a crop for each index of a block.
Views = dict[int, RenderedPage]
WHOLE_PAGE = -1


@dataclass
class PreparedTask:
    task: PageTask
    views: Views = field(default_factory=dict)
    inputs: dict[int, object] = field(default_factory=dict)  # the model's, for the views that are not blank
    error: Exception | None = None


def parse_pages(parser: Transcriber, tasks: Iterable[PageTask]) -> Iterator[ParsedPage]:
    """In the order of finishing. A page is decoded only when there is room for it, which bounds the memory.

    Raises ServerDownError, once the pages that were under way have ended.
    """
    waiting = deque(tasks)

    def run(task: PageTask) -> Result:
        return task, _parse_task(parser, task)

    if parser._batches is not None:
        results = _run_in_batches(parser, parser._batches, waiting)
    elif parser._concurrency > 1:
        results = _run_in_threads(run, waiting, parser._concurrency)
    else:
        results = _run_in_turn(run, waiting)
    for task, page in results:
        is_second_pass = task.first_pass is not None
        is_final = is_second_pass or not (parser._second_pass and crop_boxes(page))
        if not is_final:
            waiting.appendleft(task._replace(first_pass=page))
        if task.first_pass is not None and page.error is not None:
            page = without_second_pass(task.first_pass, page.error)
        yield ParsedPage(task.file, page, is_final, is_second_pass)


def failed_page(number: int, error: BaseException) -> Page:
    if isinstance(error, MemoryError) and not str(error):
        return Page(number=number, error="The memory ran out. Close other programs, or lower the dpi.")
    return Page(number=number, error=str(error) or type(error).__name__)


def without_second_pass(first_pass: Page, error: str) -> Page:
    return replace(first_pass, warnings=(*first_pass.warnings, f"{NO_SECOND_PASS} {error}"))


def has_failed(page: Page) -> bool:
    """In either pass."""
    return page.error is not None or any(warning.startswith(NO_SECOND_PASS) for warning in page.warnings)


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


def _run_in_batches(
    parser: Transcriber, read: BatchReader[Any, Transcript], waiting: deque[PageTask]
) -> Iterator[Result]:
    def prepare(task: PageTask) -> PreparedTask:
        try:
            views = _draw_views(task)
            inputs = {key: parser._prepare(view) for key, view in views.items() if not is_blank(view.image)}
        except PAGE_ERRORS as error:
            return PreparedTask(task, error=error)
        return PreparedTask(task, views, inputs)

    for batch in prepared_ahead(prepare, waiting, lambda: read.size):
        answers = iter(read([inputs for prepared in batch for inputs in prepared.inputs.values()]))
        for prepared in batch:
            task = prepared.task
            transcripts = {}
            for key in prepared.inputs:
                answer = next(answers)
                if isinstance(answer, Exception):
                    prepared.error = answer
                else:
                    transcripts[key] = answer
            if prepared.error is None:
                yield task, _finish_task(parser, task, prepared.views, transcripts)
            else:
                yield task, failed_page(task.number, prepared.error)


def _parse_task(parser: Transcriber, task: PageTask) -> Page:
    try:
        views = _draw_views(task)
        transcripts = {key: parser._transcribe(view) for key, view in views.items() if not is_blank(view.image)}
        return _finish_task(parser, task, views, transcripts)
    except ServerDownError:
        raise
    except PAGE_ERRORS as error:
        return failed_page(task.number, error)


def _draw_views(task: PageTask) -> Views:
    rendered = task.file.read(task.number)
    if task.first_pass is None:
        return {WHOLE_PAGE: rendered}
    boxes = crop_boxes(task.first_pass)
    return {index: replace(rendered, image=rendered.image.crop(box)) for index, box in boxes.items()}


def _finish_task(parser: Transcriber, task: PageTask, views: Views, transcripts: Mapping[int, Transcript]) -> Page:
    """A blank view has no transcript."""
    nothing = Transcript("", cut_off=False)
    readings = {
        key: _read_page(parser, view, transcripts.get(key, nothing), task.number) for key, view in views.items()
    }
    return readings[WHOLE_PAGE] if task.first_pass is None else with_crops(task.first_pass, readings)


def _read_page(parser: Transcriber, rendered: RenderedPage, transcript: Transcript, number: int) -> Page:
    image = rendered.image
    text, cut_off = transcript
    before_loop = without_loop(text) if cut_off and parser._stop_loops else None
    looped = before_loop is not None
    output = text if before_loop is None else before_loop
    page = Page.from_output(output, image.width, image.height, number=number, dpi=rendered.dpi, cut_off=cut_off)
    warnings = (*rendered.warnings, NO_ANSWER) if _is_unanswered(page, image) else rendered.warnings
    return replace(page, looped=looped, warnings=warnings)


def _is_unanswered(page: Page, image: Image.Image) -> bool:
    return not page.blocks and not page.cut_off and has_ink(image)
