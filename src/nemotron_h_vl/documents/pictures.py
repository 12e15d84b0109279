"""Cut a document's pictures and charts out of its pages."""

import os
from pathlib import Path

from nemotron_h_vl.documents.document import Document, Page
from nemotron_h_vl.documents.drawing import check_same_size
from nemotron_h_vl.documents.page_files import PageFile, PageSource, open_pages
from nemotron_h_vl.documents.rendering import RenderOptions
from nemotron_h_vl.media.limits import file_limits

PICTURE_KINDS = ("Picture", "Chart")

Links = dict[tuple[int, int], str]  # as in RenderOptions.pictures


def save_pictures(
    source: PageSource,
    document: Document,
    folder: str | os.PathLike[str],
    *,
    password: str | None = None,
    **limits: float,
) -> Links:
    """Reads the pages from `source` again. Returns the `pictures` of RenderOptions, for a file beside the folder."""
    folder = Path(folder)
    file = open_pages(source, file_limits(limits), password=password)
    folder.mkdir(parents=True, exist_ok=True)
    write_pictures(file, document, folder, RenderOptions())
    return picture_links(document, folder.resolve().name, RenderOptions())


def picture_links(document: Document, folder_name: str, options: RenderOptions) -> Links:
    links = {}
    for page in document.pages:
        for index, name in _picture_names(page, options).items():
            links[page.number, index] = f"{folder_name}/{name}"
    return links


def write_pictures(file: PageFile, document: Document, folder: Path, options: RenderOptions) -> None:
    for page in document.pages:
        names = _picture_names(page, options)
        if not names:
            continue
        image = file.read(file.check_number(page.number), page.dpi).image
        check_same_size(image, page)
        for index, name in names.items():
            image.crop(page.blocks[index].box).save(folder / name)


def _picture_names(page: Page, options: RenderOptions) -> dict[int, str]:
    """By the index of the block. The name has the block's place in the reading order, as `draw_boxes` shows it."""
    names = {}
    for index, block in enumerate(page.blocks):
        left, top, right, bottom = block.box or (0, 0, 0, 0)
        if block.kind in PICTURE_KINDS and options.keeps(block) and left < right and top < bottom:
            names[index] = f"page-{page.number:d}-{block.kind.lower()}-{index + 1}.png"
    return names
