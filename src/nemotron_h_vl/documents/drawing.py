"""A page with its boxes."""

import zlib

from PIL import Image, ImageDraw, ImageFont

from nemotron_h_vl.documents.document import Page
from nemotron_h_vl.documents.page_files import PageSource, open_pages
from nemotron_h_vl.media.limits import file_limits


def draw_boxes(source: PageSource, page: Page, *, password: str | None = None, **limits: float) -> Image.Image:
    """Reads the page from `source` again, and labels each box with its place in the reading order and its class."""
    file = open_pages(source, file_limits(limits), page.dpi, password)
    image = file.read(file.check_number(page.number)).image
    return draw_on(image, page)


def check_same_size(image: Image.Image, page: Page) -> None:
    if page.error is None and image.size != (page.width, page.height):
        raise ValueError(
            f"Page {page.number} is {image.width} x {image.height} pixels in this file, and was parsed at "
            f"{page.width} x {page.height}. Pass the file that it came from."
        )


def draw_on(image: Image.Image, page: Page) -> Image.Image:
    check_same_size(image, page)
    canvas = ImageDraw.Draw(image)
    thickness = max(1, max(image.size) // 700)
    font = ImageFont.load_default(8 * thickness + 2)
    for place, block in enumerate(page.blocks, 1):
        if not block.box:
            continue
        colour = _colour_of(str(block.kind))
        canvas.rectangle(block.box, outline=colour, width=thickness)

        label = f"{place} {block.kind}"
        _, _, label_width, label_height = canvas.textbbox((0, 0), label, font)
        left = block.box[0]
        top = max(0, block.box[1] - label_height)
        canvas.rectangle((left, top, left + label_width, top + label_height), fill=colour)
        canvas.text((left, top), label, "white", font)
    return image


def _colour_of(kind: str) -> str:
    hue = zlib.crc32(kind.encode()) % 360  # unlike `hash`, the same in every run
    return f"hsl({hue}, 90%, 35%)"
