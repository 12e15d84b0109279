"""Tell a model that is stuck in a loop from a page that repeats itself.

A form may have a hundred equal rows, and a table of contents a long line of dots. But what a page repeats fits on the
page, so text counts as a loop only when it has grown past that.
"""

import re
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteria

from nemotron_h_vl.documents.blocks import CLASS

# In characters.
LONGEST_UNIT = 4000
SHORTEST_RUN = 1000
LONGEST_LINE = 2000
LONGEST_UNFINISHED_RUN = 8000  # when the length limit is reached inside it
UNSETTLED = 3  # at the end of a text, where a character may still lack some of its bytes

FEWEST_REPEATS = 5
MOST_TABLE_ROWS = 250  # on the model's tallest page, each would be 8 pixels high
MOST_LINES = 100
KEPT_REPEATS = 2
LINE_END = re.compile(r"\\\\\s*|(?:\n|<br>)\s*")
TABLE_ROW = re.compile(r"\\\\|\|")

CHARACTERS_BETWEEN_CHECKS = 200
TOKENS_BETWEEN_CHECKS = 64
REPEATED_TOKENS = 16  # at the end of any loop, and seldom of anything else


class Run(NamedTuple):
    """The end of a text, in which one unit follows itself."""

    start: int
    unit: str
    text: str


def is_looping(text: str) -> bool:
    run = _final_run(text)
    return run is not None and _exceeds_a_page(run)


def without_loop(text: str) -> str | None:
    """An unfinished answer, up to the first turns of the loop in which it ends. None if it ends in none."""
    run = _final_run(text)
    if run is None or not (_exceeds_a_page(run) or len(run.text) > LONGEST_UNFINISHED_RUN):
        return None
    kept = text[: run.start + KEPT_REPEATS * len(run.unit)]
    block_ends = [found.end() for found in re.finditer(CLASS, kept) if found.end() > run.start]
    return kept[: max(block_ends, default=None)]


def _final_run(text: str) -> Run | None:
    text = text[:-UNSETTLED]
    tail_start = len(text) - SHORTEST_RUN
    if tail_start <= 0:
        return None
    earlier = text.rfind(text[tail_start:], max(0, tail_start - LONGEST_UNIT), len(text) - 1)
    if earlier < 0:
        return None
    period = tail_start - earlier
    start = earlier
    while start and text[start - 1] == text[start - 1 + period]:
        start -= 1
    if len(text) - start < FEWEST_REPEATS * period:
        return None
    return Run(start, text[start : start + period], text[start:])


def _exceeds_a_page(run: Run) -> bool:
    unit = run.unit * 2  # the run may start in the middle of a mark
    if re.search(CLASS, unit):  # no page has the same block in the same place twice
        return True
    if not LINE_END.search(unit):
        return len(run.text) > LONGEST_LINE
    most_lines = MOST_TABLE_ROWS if TABLE_ROW.search(unit) else MOST_LINES
    return len(LINE_END.findall(run.text)) > most_lines


class StreamWatch:
    """Whether a text that arrives in pieces has begun to loop."""

    def __init__(self) -> None:
        self._checked = 0

    def __call__(self, text: str) -> bool:
        if 0 <= len(text) - self._checked < CHARACTERS_BETWEEN_CHECKS:  # a retry starts the text again
            return False
        self._checked = len(text)
        return is_looping(text)


class LoopStop(StoppingCriteria):
    """Ends each row of `generate` that loops. It looks seldom, because a look makes a GPU wait."""

    def __init__(self, decode: Callable[[list[int]], str], prompt_length: int, padding: int | None = None) -> None:
        self._decode = decode
        self._prompt_length = prompt_length
        self._padding = padding
        self._checked = prompt_length
        self._verdicts: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        if self._verdicts is None:
            self._verdicts = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        if input_ids.shape[1] - self._checked >= TOKENS_BETWEEN_CHECKS:
            self._checked = input_ids.shape[1]
            rows = input_ids[:, self._prompt_length :].tolist()
            self._verdicts = self._verdicts.new_tensor([self._is_looping(row) for row in rows])
        return self._verdicts

    def _is_looping(self, ids: list[int]) -> bool:
        """Decoding all the rows of a batch would take as long as a GPU takes for the steps between two looks."""
        has_ended = ids[-1] == self._padding
        ends_in_repeat = array("q", ids[-REPEATED_TOKENS:]).tobytes() in array("q", ids[:-1]).tobytes()
        return not has_ended and ends_in_repeat and is_looping(self._decode(ids))
