"""The pictures that `tiles` draws: an image under its grid, and a video's frames side by side."""

import math

from PIL import Image, ImageDraw
from torch import Tensor

from nemotron_h_vl.nano.tiling import Grid

# In pixels.
LONGEST_SIDE = 1280
SHORTEST_SIDE = 32
FRAME_SIDE = 240
GAP = 8
CAPTION_HEIGHT = 22

LINE_COLOUR = (255, 0, 140)
SHADE_COLOUR = (20, 20, 30)
SHADE_OPACITY = 170


def draw_grid(image: Image.Image, grid: Grid) -> Image.Image:
    longest_side = max(*image.size, 2 * FRAME_SIDE)
    image = fit(image, min(longest_side, LONGEST_SIDE))
    canvas = ImageDraw.Draw(image)
    tile_width = image.width / grid.columns
    tile_height = image.height / grid.rows
    for index in range(grid.columns * grid.rows):
        row, column = divmod(index, grid.columns)
        left = column * tile_width
        top = row * tile_height
        canvas.rectangle((left, top, left + tile_width, top + tile_height), outline=LINE_COLOUR, width=2)
        canvas.text((left + 6, top + 4), str(index + 1), "white", font_size=18, stroke_width=2, stroke_fill="black")
    return image


def shade(frame: Image.Image, is_kept: Tensor) -> Image.Image:
    """Darken the squares whose tokens are dropped. `is_kept` is (rows, columns)."""
    opacity = (~is_kept * SHADE_OPACITY).byte().numpy()
    mask = Image.fromarray(opacity).resize(frame.size, Image.Resampling.NEAREST)
    dark = Image.new("RGB", frame.size, SHADE_COLOUR)
    return Image.composite(dark, frame, mask)


def contact_sheet(frames: list[Image.Image], captions: list[str]) -> Image.Image:
    """About as many rows as columns, and at least four frames to a row."""
    columns = max(4, math.ceil(math.sqrt(len(frames))))
    columns = min(columns, len(frames))
    rows = math.ceil(len(frames) / columns)
    cell_width = FRAME_SIDE + GAP
    cell_height = max(frame.height for frame in frames) + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (columns * cell_width + GAP, rows * cell_height + GAP), "white")
    canvas = ImageDraw.Draw(sheet)
    for index, (frame, caption) in enumerate(zip(frames, captions, strict=True)):
        row, column = divmod(index, columns)
        left = GAP + column * cell_width
        top = GAP + row * cell_height
        sheet.paste(frame, (left, top + CAPTION_HEIGHT))
        canvas.text((left, top), caption, "black", font_size=15)
    return sheet


def fit(image: Image.Image, longest_side: int = FRAME_SIDE) -> Image.Image:
    """A very thin image is widened, so that the lines do not hide it."""
    width = round(image.width * longest_side / max(image.size))
    height = round(image.height * longest_side / max(image.size))
    return image.resize((max(width, SHORTEST_SIDE), max(height, SHORTEST_SIDE)))
