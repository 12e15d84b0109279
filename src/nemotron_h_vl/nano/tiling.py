"""Geometry of tiles: which grid an image gets, and what that costs in tokens."""

import math
from typing import NamedTuple


class Grid(NamedTuple):
    columns: int
    rows: int

    def count_tiles(self, use_thumbnail: bool) -> int:
        """Tiles that the vision encoder sees. A single tile is its own thumbnail."""
        tiles = self.columns * self.rows
        if use_thumbnail and tiles > 1:
            return tiles + 1
        return tiles


def tokens_per_tile(tile_size: int, patch_size: int, downsample_ratio: float) -> int:
    merge_size = 1 / downsample_ratio if downsample_ratio > 0 else 0  # patches along each side of a token
    if merge_size == 0 or merge_size % 1 != 0 or tile_size % (patch_size * merge_size) != 0:
        raise ValueError(
            f"A tile of {tile_size} pixels cannot be cut into patches of {patch_size} and merged by a "
            f"downsample_ratio of {downsample_ratio}. The ratio must be 1/n, and the tile a multiple of n patches."
        )
    tokens_per_side = int(tile_size // (patch_size * merge_size))
    return tokens_per_side**2


def grids_up_to(max_tiles: int) -> list[Grid]:
    """Every grid of at most `max_tiles` tiles, fewest tiles first."""
    grids = []
    for columns in range(1, max_tiles + 1):
        for rows in range(1, max_tiles // columns + 1):
            grids.append(Grid(columns, rows))
    return sorted(grids, key=lambda grid: grid.columns * grid.rows)


def choose_grid(width: int, height: int, tile_size: int, max_tiles: int) -> Grid:
    """The grid nearest to the image's aspect ratio. A tie goes to the larger grid if the image fills over half."""
    best = Grid(1, 1)
    best_error = math.inf
    for grid in grids_up_to(max_tiles):
        # In doubles, as published: exact fractions would break some ties the other way.
        error = abs(width / height - grid.columns / grid.rows)
        fills_half = 2 * width * height > tile_size**2 * grid.columns * grid.rows
        if error < best_error or (error == best_error and fills_half):
            best = grid
            best_error = error
    return best


def fullest_grid(max_tiles: int) -> Grid:
    """The most nearly square landscape grid of exactly `max_tiles` tiles."""
    divisors = [rows for rows in range(1, math.isqrt(max_tiles) + 1) if max_tiles % rows == 0]
    rows = max(divisors)
    return Grid(max_tiles // rows, rows)
