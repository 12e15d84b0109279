"""NVIDIA's second pass: each table and chart is cut out of its page, and read again by itself."""

from collections.abc import Mapping
from dataclasses import replace

from nemotron_h_vl.documents.blocks import Block, Box
from nemotron_h_vl.documents.document import Page

CROPPED_KINDS = ("Table", "Chart")
MARGIN_PIXELS = 12
MARGIN_SHARE = 0.04  # of the box's side


def crop_boxes(page: Page) -> dict[int, Box]:
    """By the index of the block."""
    crops = {}
    for index, block in enumerate(page.blocks):
        if block.kind in CROPPED_KINDS and block.box:
            left, top, right, bottom = block.box
            across = round(MARGIN_PIXELS + MARGIN_SHARE * (right - left))
            down = round(MARGIN_PIXELS + MARGIN_SHARE * (bottom - top))
            crops[index] = (
                max(left - across, 0),
                max(top - down, 0),
                min(right + across, page.width),
                min(bottom + down, page.height),
            )
    return crops


def with_crops(page: Page, readings: Mapping[int, Page]) -> Page:
    """`readings` are of the `crop_boxes`. The first reading of a block stands unless the second is sound."""
    crops = crop_boxes(page)
    blocks: list[Block] = []
    for index, block in enumerate(page.blocks):
        found = _found_in_crop(page, block, readings[index], crops[index]) if index in crops else []
        is_sound = any(each.tables for each in found) and not any(each.problem == "unparsed" for each in found)
        blocks += found if is_sound else [block]
    return replace(page, blocks=tuple(blocks))


def _found_in_crop(page: Page, original: Block, reading: Page, crop: Box) -> list[Block]:
    """With boxes on the page. The margin shows parts of the neighbours, which the page has already."""
    if reading.cut_off:
        return []
    neighbours = [block for block in page.blocks if block is not original]
    x, y, _, _ = crop
    found = []
    for block in reading.blocks:
        if block.box is None:
            return []
        left, top, right, bottom = block.box
        moved = replace(block, box=(left + x, top + y, right + x, bottom + y))
        is_repeat = not moved.tables and any(_is_centred_in(moved, other) for other in neighbours)
        if _is_centred_in(moved, original) and not is_repeat:
            found.append(moved)
    return found


def _is_centred_in(inner: Block, outer: Block) -> bool:
    if inner.box is None or outer.box is None:
        return False
    left, top, right, bottom = outer.box
    x = (inner.box[0] + inner.box[2]) / 2
    y = (inner.box[1] + inner.box[3]) / 2
    return left <= x <= right and top <= y <= bottom
