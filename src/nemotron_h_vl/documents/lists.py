"""Find the items of a list, and how they are nested."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nemotron_h_vl.documents.blocks import BULLET_SIGN, Block

BULLET_IN_TEXT = re.compile(rf"(?:^|<br ?/?>)([ \t]*){BULLET_SIGN}[ \t]*(?=\S)", re.MULTILINE)
MARK = re.compile(r"^([ \t]*)(- |[0-9]{1,9}[.)] )", re.MULTILINE)
BLANK_LINE = re.compile(r"\n\s*\n")
MAX_DEPTH = 8

# As shares of the page's width.
SPACE_WIDTH = 0.01  # of a space that the model wrote ahead of an item
LEAST_INDENT = 0.015  # labels that are aligned on the right, such as 9. and 10., differ by less
MOST_INDENT = 0.15  # a block that starts further from the one before is in another column


@dataclass
class ListItem:
    block: Block
    mark: str  # a bullet or a number with its space, or nothing
    text: str
    offset: float  # from the page's left edge
    children: list["ListItem"] = field(default_factory=list)


def is_list(block: Block) -> bool:
    if not block.text or block.problem or block.table:
        return False
    return block.kind == "List-item" or (block.kind == "Text" and BULLET_IN_TEXT.search(block.text) is not None)


def starts_an_item(block: Block) -> bool:
    return is_list(block) and MARK.match(_with_dashes(block).lstrip("\n")) is not None


def nest_items(blocks: Iterable[Block], page_width: int) -> list[ListItem]:
    """The outermost items of neighbouring blocks. An item is within the one above it if it starts further right."""
    outermost: list[ListItem] = []
    ancestors: list[ListItem] = []
    for block in blocks:
        if ancestors and not _is_below(block, ancestors[-1].block, page_width):
            ancestors = []
        for item in _read_items(block, page_width):
            while ancestors and item.offset < ancestors[-1].offset + LEAST_INDENT:
                ancestors.pop()
            del ancestors[MAX_DEPTH - 1 :]
            siblings = ancestors[-1].children if ancestors else outermost
            siblings.append(item)
            ancestors.append(item)
    return outermost


def _is_below(block: Block, before: Block, page_width: int) -> bool:
    """Whether the two are in one column."""
    if block.box is None or before.box is None:
        return True
    left, top, _, _ = block.box
    left_before, top_before, _, _ = before.box
    return top >= top_before and left - left_before <= MOST_INDENT * page_width


def _read_items(block: Block, page_width: int) -> list[ListItem]:
    left = block.box[0] / page_width if block.box and page_width else 0.0
    unmarked, *parts = MARK.split(_with_dashes(block))
    items = _paragraphs(block, unmarked, left)
    for indent, mark, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        offset = left + SPACE_WIDTH * len(indent.expandtabs(4))
        # In running text, a blank line ends the list.
        own, *after = BLANK_LINE.split(text, maxsplit=1) if block.kind == "Text" else [text]
        items.append(ListItem(block, mark, own.strip(), offset))
        items += _paragraphs(block, "".join(after), left)
    return items


def _paragraphs(block: Block, text: str, offset: float) -> list[ListItem]:
    return [ListItem(block, "", each.strip(), offset) for each in BLANK_LINE.split(text) if each.strip()]


def _with_dashes(block: Block) -> str:
    return BULLET_IN_TEXT.sub(r"\n\1- ", block.text)
