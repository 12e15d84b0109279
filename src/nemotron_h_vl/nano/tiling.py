"""Geometry of tiles: which grid an image gets, and what that costs in tokens."""

from typing import NamedTuple


class Grid(NamedTuple):
    columns: int
    rows: int

    def count_tiles(self, use_thumbnail: bool) -> int:
        """Tiles that the tower sees. A single tile is its own thumbnail."""
        tiles = self.columns * self.rows
        return tiles + (use_thumbnail and tiles > 1)


def tokens_per_tile(tile_size: int, patch_size: int, downsample_ratio: float) -> int:
    merged = 1 / downsample_ratio if downsample_ratio > 0 else 0
    if not merged or merged % 1 or tile_size % (patch_size * merged):
        raise ValueError(
            f"A tile of {tile_size} pixels cannot be cut into patches of {patch_size} and merged by a "
            f"downsample_ratio of {downsample_ratio}. The ratio must be 1/n, and the tile a multiple of n patches."
        )
    return int(tile_size // (patch_size * merged)) ** 2


def grids_up_to(max_tiles: int) -> list[Grid]:
    """Every grid of at most `max_tiles` tiles, fewest tiles first."""
    grids = (Grid(columns, rows) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1))
    return sorted(grids, key=lambda grid: grid.columns * grid.rows)


def choose_grid(width: int, height: int, tile_size: int, max_tiles: int) -> Grid:
    """The grid nearest to the image's aspect ratio. A tie goes to the larger grid if the image fills over half."""
    best, best_error = Grid(1, 1), float("inf")
    for grid in grids_up_to(max_tiles):
        # In doubles, as published: exact fractions would break some ties the other way.
        error = abs(width / height - grid.columns / grid.rows)
        fills_half = 2 * width * height > tile_size**2 * grid.columns * grid.rows
        if error < best_error or (error == best_error and fills_half):
            best, best_error = grid, error
    return best


def fullest_grid(max_tiles: int) -> Grid:
    """The most nearly square landscape grid of exactly `max_tiles` tiles."""
    rows = max(rows for rows in range(1, int(max_tiles**0.5) + 1) if max_tiles % rows == 0)
    return Grid(max_tiles // rows, rows)
