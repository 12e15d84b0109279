"""Convert the text of a flag to its value, for argparse's `type`."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import NamedTuple

PAGE_RANGE = re.compile(r"(?P<first>[1-9]\d*)(?:(?P<dash>-)(?P<last>[1-9]\d*)?)?")


class PageRange(NamedTuple):
    first: int
    last: int | None  # None runs to the end


def count(text: str) -> float:
    return _number(text, int, lambda value: value >= 1, "an integer of 1 or more")


def count_from_zero(text: str) -> float:
    return _number(text, int, lambda value: value >= 0, "an integer of 0 or more")


def amount(text: str) -> float:
    return _number(text, float, lambda value: 0 < value < math.inf, "a number above 0")


def rate(text: str) -> float:
    return _number(text, float, lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")


def tolerance(text: str) -> float:
    return _number(text, float, lambda value: value >= 0, "a number of 0 or more")


def temperature(text: str) -> float:
    return _number(text, float, lambda value: value == 0 or 0.001 <= value <= 100, "0, or from 0.001 to 100")


def seed(text: str) -> float:
    return _number(text, int, lambda value: 0 <= value < 2**63, "an integer of 0 or more, below 2**63")


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"must be cpu, cuda, cuda:N or mps, not {text!r}")
    return text


def page_ranges(text: str) -> list[PageRange]:
    ranges = []
    for part in text.split(","):
        page_range = _page_range(part.strip())
        if page_range is None:
            raise ArgumentTypeError(f"must be pages from 1 and rising ranges, such as 1,4-6,9-, not {text!r}")
        ranges.append(page_range)
    return ranges


def _number(text: str, convert: Callable[[str], float], is_valid: Callable[[float], bool], rule: str) -> float:
    refusal = ArgumentTypeError(f"must be {rule}, not {text!r}")
    try:
        value = convert(text)
    except ValueError:
        raise refusal from None
    if not is_valid(value):
        raise refusal
    return value


def _page_range(text: str) -> PageRange | None:
    found = PAGE_RANGE.fullmatch(text)
    if not found:
        return None
    first = int(found["first"])
    if not found["dash"]:
        return PageRange(first, first)
    if not found["last"]:
        return PageRange(first, None)
    last = int(found["last"])
    return PageRange(first, last) if first <= last else None
