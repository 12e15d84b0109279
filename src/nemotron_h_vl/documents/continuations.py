"""Join a paragraph that a column's or a page's end has cut in two. The model ends its first part with <tbc>."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from nemotron_h_vl.documents.blocks import Block
from nemotron_h_vl.documents.lists import starts_an_item

PROSE = ("Text", "List-item", "Bibliography", "Footnote", "Caption")
# These may stand between the two parts.
FLOATING = ("Page-header", "Page-footer", "Footnote", "Caption", "Picture", "Table", "Chart")
BROKEN_WORD = re.compile(r"[^\W\d_][-\xad]\Z")
BROKEN_AFTER_NUMBER = re.compile(r"\d[-\u2013]\Z")  # as in 1990-1995 and 3-year
UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Thai, Lao, Chinese, Japanese


def join_continued(blocks: Iterable[Block], is_kept: Callable[[Block], bool]) -> list[Block]:
    """The first part gets the text of the later ones, if all are kept. They stay in their places, empty."""
    joined = list(blocks)
    for index in reversed(range(len(joined))):
        first = joined[index]
        if not (first.is_continued and _is_prose(first)):
            continue
        place = _find_rest(joined, index)
        if place is not None and is_kept(first) and is_kept(joined[place]):
            joined[index] = replace(first, text=_join(first.text, joined[place].text.lstrip()))
            joined[place] = replace(joined[place], text="")
    return joined


def _is_prose(block: Block) -> bool:
    return block.kind in PROSE and bool(block.text) and not block.table and not block.problem


def _find_rest(blocks: list[Block], index: int) -> int | None:
    kind = blocks[index].kind
    for place in range(index + 1, len(blocks)):
        block = blocks[place]
        is_alike = block.kind == kind or (block.kind == "Text" and kind not in FLOATING)
        if is_alike:
            return place if _is_prose(block) and not starts_an_item(block) else None
        if block.kind not in FLOATING:
            return None
    return None


def _join(first: str, rest: str) -> str:
    if BROKEN_WORD.search(first):
        is_only_a_break = first[-1] == "\xad" or rest[0].islower()
        return (first[:-1] if is_only_a_break else first) + rest
    if BROKEN_AFTER_NUMBER.search(first):
        return first + rest
    if UNSPACED_SCRIPT.match(first[-1]) and UNSPACED_SCRIPT.match(rest):
        return first + rest
    return f"{first} {rest}"
