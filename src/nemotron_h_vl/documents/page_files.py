"""The pages of a PDF, a TIFF or an image, as pixels, one at a time."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pypdfium2
from PIL import ExifTags, Image, ImageSequence

from nemotron_h_vl.media.files import MediaFile, is_file_source, is_url
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.images import (
    TIFF_PREVIEW_OR_MASK,
    TIFF_SUBFILE_TYPE,
    Picture,
    _without_pillows_limit,
    check_size,
    identify,
)
from nemotron_h_vl.media.limits import Limits, positive_integer, positive_number

DEFAULT_DPI = 150  # A4 and Letter fit the model's canvas without being resampled
POINTS_PER_INCH = 72
MOST_STRETCH = 5  # resolutions that differ by more are taken for a mistake
PDFIUM_LOCK = threading.Lock()  # it is not thread-safe, even across documents
ENCRYPTED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)


class PageFile:
    """Knows each page's size before any is decoded. Pages count from 1."""

    sizes: list[tuple[int, int]]
    dpi: float | None = None

    def __init__(self, source: Any, limits: Limits) -> None:
        self.source, self.limits, self._stamp = source, limits, _stamp(source)

    def select(self, pages: Iterable[int] | None) -> list[int]:
        if not isinstance(pages, Iterable | None):
            raise TypeError(f"pages takes a list of numbers, such as [{pages}].")
        count, numbers = len(self.sizes), set()
        for page in range(1, count + 1) if pages is None else pages:
            if (number := positive_integer("A page's number", page)) > count:
                name = getattr(self.source, "name", "the image")
                raise ValueError(f"There is no page {number} in {name}, which ends with page {count}.")
            numbers.add(number)
        return sorted(numbers)

    def check(self, number: int) -> None:
        check_size(*self.sizes[number - 1], self.limits)

    def read(self, number: int) -> Image.Image:
        """RGB, and upright."""
        self.check(number)
        if _stamp(self.source) != self._stamp:
            raise OSError(f"{self.source.name} changed while it was being read.")
        return self._decode(number - 1)

    def _decode(self, index: int) -> Image.Image:
        raise NotImplementedError


class Pdf(PageFile):
    def __init__(self, source: MediaFile, limits: Limits, dpi: float) -> None:
        super().__init__(source, limits)
        # PDFium rounds sizes up, and a rounding error would make 8.5 inches at 150 dpi 1276 pixels.
        self.dpi, self._scale = dpi, dpi / POINTS_PER_INCH * (1 - 1e-7)
        with self._opened() as pdf:
            self.sizes = [self._size(pdf, index) for index in range(len(pdf))]

    def check(self, number: int) -> None:
        width, height = self.sizes[number - 1]
        if not width or not height:
            raise ValueError("The page is damaged or missing in the PDF.")
        subject = f"At {self.dpi:g} dpi the page is {width} x {height}, or {width * height:,} pixels"
        self.limits.enforce("max_image_pixels", width * height, subject, "lower the dpi")

    def _size(self, pdf: Any, index: int) -> tuple[int, int]:
        try:
            width, height = pdf.get_page_size(index)
        except pypdfium2.PdfiumError:  # the other pages may be sound
            return 0, 0
        return math.ceil(width * self._scale), math.ceil(height * self._scale)

    def _decode(self, index: int) -> Image.Image:
        with self._opened() as pdf:
            pdf.init_forms()  # or what was typed into a form is not drawn
            bitmap = pdf[index].render(scale=self._scale)
            image: Image.Image = bitmap.to_pil().convert("RGB")
            bitmap.close()
            return image

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Anew for each page, because an open document keeps the images and fonts of every page that it has drawn."""
        with PDFIUM_LOCK, self.source.reading("PDF"):
            try:
                pdf = pypdfium2.PdfDocument(self.source.path or self.source.content)
            except pypdfium2.PdfiumError as error:
                if error.err_code in ENCRYPTED:
                    raise OSError(
                        "it is encrypted. Save a copy without the password, as with qpdf --decrypt."
                    ) from error
                raise OSError("it is damaged, incomplete or without pages. Download or export it again.") from error
            with pdf:
                yield pdf


class Tiff(PageFile):
    def __init__(self, source: MediaFile, limits: Limits) -> None:
        super().__init__(source, limits)
        frames: list[tuple[int, tuple[int, int]]] = []
        try:
            with self._opened() as tiff:
                for frame in ImageSequence.Iterator(tiff):
                    frames.append((tiff.tag_v2.get(TIFF_SUBFILE_TYPE, 0), _in_square_pixels(frame)))
        except (OSError, ValueError):
            if not frames:
                raise
            frames.append((0, (0, 0)))
        self._frames = [index for index, (kind, _) in enumerate(frames) if not kind & TIFF_PREVIEW_OR_MASK] or [0]
        self.sizes = [frames[index][1] for index in self._frames]

    def check(self, number: int) -> None:
        if self.sizes[number - 1] == (0, 0):
            raise ValueError("The TIFF is damaged or cut short here, so any later pages are missing too.")
        super().check(number)

    def _decode(self, index: int) -> Image.Image:
        with self._opened() as tiff:
            tiff.seek(self._frames[index])
            return as_shown(tiff).resize(self.sizes[index])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self.source.reading("TIFF"), identify(self.source) as tiff, _without_pillows_limit():
            yield tiff


class OneImage(PageFile):
    def __init__(self, source: Any, limits: Limits) -> None:
        super().__init__(source, limits)
        self._picture = Picture(source, limits)
        self.sizes = [self._picture.size]

    def _decode(self, index: int) -> Image.Image:
        rgb = self._picture.read()
        return Image.fromarray(rgb if rgb.dtype == np.uint8 else (rgb * 255).round().astype(np.uint8))


def open_pages(source: Any, limits: Limits, dpi: float | None = None) -> PageFile:
    """The content tells the format. Only a PDF uses `dpi`."""
    if not is_file_source(source):
        return OneImage(source, limits)
    file = MediaFile.of(source, limits)
    with file.reading("file"), file.open() as stream:
        head, kind = stream.read(1024), None
        if not head.startswith(b"%PDF-"):
            with identify(file) as image:
                kind = image and image.format
        if not kind and b"%PDF-" not in head:  # readers allow other bytes before the mark
            raise OSError("it is neither a PDF nor an image in a format that Pillow reads")
    if not kind:
        return Pdf(file, limits, DEFAULT_DPI if dpi is None else positive_number("dpi", dpi))
    return Tiff(file, limits) if kind == "TIFF" else OneImage(file, limits)


def name_of(source: Any) -> str:
    """A path or a URL as it was given, less a URL's password and query, which may hold a key."""
    if not isinstance(source, str | os.PathLike) or is_url(source, ("data:",)):
        return ""
    if not is_url(source):
        return str(os.fspath(source))
    url = urlsplit(str(source))
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _in_square_pixels(frame: Any) -> tuple[int, int]:
    """A page's size as it prints. A fax has half as many dots to the inch down the page as across it."""
    (width, height), dpi = frame.size, [float(each) for each in frame.info.get("dpi", (1, 1))]
    across, down = reversed(dpi) if frame.tag_v2.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else dpi
    if not 0 < across / MOST_STRETCH <= down <= across * MOST_STRETCH:
        return width, height
    return round(width * max(down / across, 1)), round(height * max(across / down, 1))


def _stamp(source: Any) -> tuple[int, int] | None:
    if not isinstance(source, MediaFile) or source.path is None:
        return None
    status = source.path.stat()
    return status.st_size, status.st_mtime_ns
