"""The pages that --pages and --dpi choose from a PDF, or from a TIFF of several."""

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from nemotron_h_vl.cli.flag_values import PageRange
from nemotron_h_vl.cli.output import report_warning
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.images import identify
from nemotron_h_vl.media.limits import Limits

if TYPE_CHECKING:
    from nemotron_h_vl.documents.page_files import PageFile


class Pages(NamedTuple):
    name: str
    file: "PageFile"
    numbers: list[int]

    def read(self, number: int) -> Image.Image:
        page = self.file.read(number)
        for loss in page.warnings:
            report_warning(f"{self.name}, page {number}: {loss}")
        return page.image


class PageChoice:
    """With `allows_shorter`, a document needs only one of the pages, as suits a folder of them."""

    def __init__(self, args: Namespace, allows_shorter: bool = False) -> None:
        self.allows_shorter = allows_shorter
        self.ranges: list[PageRange] | None = args.pages
        self.dpi: float | None = args.dpi
        self.password: str | None = args.password
        self.has_seen_pages = False
        self.has_seen_pdf = False

    def open(self, source: object, limits: Limits) -> Pages | None:
        """None for anything but a PDF or a TIFF of several pages. No page is decoded."""
        if not isinstance(source, MediaFile) or not _may_have_pages(source):
            return None
        from nemotron_h_vl.documents.page_files import Pdf, open_pages  # images need none of its libraries

        file = open_pages(source, limits, self.dpi, self.password)
        if not isinstance(file, Pdf) and len(file.sizes) == 1:
            return None
        self.has_seen_pages = True
        self.has_seen_pdf |= isinstance(file, Pdf)
        count = len(file.sizes)
        ranges = self.ranges
        if ranges and self.allows_shorter:
            present = [PageRange(first, min(last or count, count)) for first, last in ranges if first <= count]
            ranges = present or ranges
        wanted = _page_numbers(ranges, count) if ranges else None
        return Pages(source.name, file, file.select(wanted))

    def check_used(self) -> None:
        if self.ranges and not self.has_seen_pages:
            raise ValueError("--pages is for a PDF, or a TIFF of several pages, and there is none. Leave it out.")
        if self.dpi and not self.has_seen_pdf:
            raise ValueError("--dpi is for PDFs, and images are read at their own size. Leave it out.")


def _may_have_pages(file: MediaFile) -> bool:
    with file.reading("file"), identify(file) as image:
        if image is not None:
            return image.format == "TIFF"
        with file.open() as stream:
            return b"%PDF-" in stream.read(1024)


def _page_numbers(ranges: list[PageRange], page_count: int) -> Iterator[int]:
    """Lazily, so that a huge range is refused at its first missing page."""
    for first, last in ranges:
        yield from range(first, (last or max(first, page_count)) + 1)
