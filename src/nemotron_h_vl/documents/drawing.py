"""A page with its boxes."""

import zlib
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nemotron_h_vl.documents.document import Page
from nemotron_h_vl.documents.page_files import open_pages
from nemotron_h_vl.media.limits import file_limits


def draw_boxes(source: Any, page: Page, **limits: Any) -> Image.Image:
    """Reads the page from `source` again, and labels each box with its place in the reading order and its class."""
    file = open_pages(source, file_limits(limits), page.dpi)
    return draw_on(file.read(*file.select([page.number])), page)


def draw_on(image: Image.Image, page: Page) -> Image.Image:
    if page.error is None and image.size != (page.width, page.height):
        raise ValueError(
            f"Page {page.number} is {image.width} x {image.height} pixels in this file, and was parsed at "
            f"{page.width} x {page.height}. Pass the file that it came from."
        )
    pen, thickness = ImageDraw.Draw(image), max(1, max(image.size) // 700)
    font = ImageFont.load_default(8 * thickness + 2)
    for place, block in enumerate(page.blocks, 1):
        if block.box:
            label, colour = f"{place} {block.kind}", f"hsl({zlib.crc32(str(block.kind).encode()) % 360}, 90%, 35%)"
            _, _, width, height = pen.textbbox((0, 0), label, font)
            left, top = block.box[0], max(0, block.box[1] - height)
            pen.rectangle(block.box, outline=colour, width=thickness)
            pen.rectangle((left, top, left + width, top + height), fill=colour)
            pen.text((left, top), label, "white", font)
    return image
