"""Which grid of patches an image or a video's frame is resized to."""

import math
from typing import NamedTuple

MERGE_SIZE = 2  # patches along each side of a token
FRAMES_PER_PAIR = 2


class Grid(NamedTuple):
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns

    @property
    def tokens(self) -> int:
        return self.patches // MERGE_SIZE**2


def image_grid(width: int, height: int, patch_size: int, fewest: int, most: int) -> Grid:
    """About the image's own size, scaled to between `fewest` and `most` patches. Both sides are even."""
    # As published, with halves going to the even number: 512 pixels give 32 patches, and 528 give 34.
    rows = round(height / patch_size + 0.5)
    columns = round(width / patch_size + 0.5)
    shrink = min(1.0, math.sqrt(most / (rows * columns)))
    rows = math.floor(rows * shrink)
    columns = math.floor(columns * shrink)
    if not rows or not columns:  # a sliver, on which the published code divides by zero
        longest = most // MERGE_SIZE
        rows = min(max(rows, 1), longest)
        columns = min(max(columns, 1), longest)
    if rows * columns < fewest < most:
        growth = math.sqrt(fewest / (rows * columns))
        rows = math.ceil(rows * growth)
        columns = math.ceil(columns * growth)
    rows = _make_even(rows, columns, most)
    return Grid(rows, _make_even(columns, rows, most))


def frame_grid(width: int, height: int, target: int, keeps_shape: bool) -> Grid:
    """About `target` patches, whatever the frame's size. Both sides are even."""
    if not keeps_shape:
        side = max(MERGE_SIZE, math.isqrt(target) // MERGE_SIZE * MERGE_SIZE)
        return Grid(side, side)
    ratio = width / height
    rows = max(1, round(math.sqrt(target / ratio)))
    columns = max(1, round(math.sqrt(target * ratio)))
    rounded_up = Grid(rows + rows % 2, columns + columns % 2)
    if rounded_up.patches <= target:
        return rounded_up
    return Grid(max(2, rows - rows % 2), max(2, columns - columns % 2))


def count_pairs(frames: int) -> int:
    """An odd last frame is doubled."""
    return math.ceil(frames / FRAMES_PER_PAIR)


def _make_even(side: int, other_side: int, most: int) -> int:
    if side % 2 == 0:
        return side
    return side + 1 if (side + 1) * other_side <= most else max(2, side - 1)
