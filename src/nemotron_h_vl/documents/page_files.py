"""The pages of a PDF, a TIFF or an image, as pixels, one at a time."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, cast
from urllib.parse import urlsplit

import numpy as np
import pypdfium2
from PIL import ExifTags, Image, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

from nemotron_h_vl.documents.ink import is_blank
from nemotron_h_vl.documents.pdf_forms import draw_with_form
from nemotron_h_vl.documents.pdf_losses import document_losses, page_losses, refuse_placeholder
from nemotron_h_vl.documents.pdf_scale import POINTS_PER_INCH, choose_dpi, least_dpi
from nemotron_h_vl.media.files import MediaFile, is_file_source, is_url
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.images import (
    TIFF_PREVIEW_OR_MASK,
    TIFF_SUBFILE_TYPE,
    Picture,
    check_size,
    identify,
    without_pillows_limit,
)
from nemotron_h_vl.media.limits import Limits, positive_integer, positive_number

Size = tuple[int, int]  # width, height
PageSource = str | os.PathLike[str] | bytes | bytearray | IO[bytes] | MediaFile | Image.Image | np.ndarray | Tensor

MOST_STRETCH = 5  # resolutions that differ by more are taken for a mistake
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
DAMAGED_SIZE = (0, 0)
PDF_MARK = b"%PDF-"
PDFIUM_LOCK = threading.Lock()  # it is not thread-safe, even across documents


@dataclass(frozen=True)
class RenderedPage:
    image: Image.Image  # RGB, and upright
    dpi: float | None = None
    text: str = ""  # a PDF's own text of the page, in the order of the file. It may be wrong or missing
    warnings: tuple[str, ...] = ()  # what the file holds and the image lacks


class PageFile:
    """Pages count from 1. An image in memory has no `file`."""

    sizes: list[Size]  # known before any page is decoded. A PDF's small page may be drawn larger

    def __init__(self, file: MediaFile | None, limits: Limits) -> None:
        self.limits = limits
        self._name = file.name if file else "the image"
        self._path = file.path if file else None
        self._stamp = _stamp(self._path)

    def select(self, pages: Iterable[int] | None) -> list[int]:
        """These numbers, or all of them, in order and without repeats."""
        if pages is None:
            return list(range(1, len(self.sizes) + 1))
        if not isinstance(pages, Iterable):
            raise TypeError(f"pages takes a list of numbers, such as [{pages}].")
        return sorted({self.check_number(page) for page in pages})

    def check_number(self, page: int) -> int:
        number = positive_integer("A page's number", page)
        if number > len(self.sizes):
            raise ValueError(f"There is no page {number} in {self._name}, which ends with page {len(self.sizes)}.")
        return number

    def check(self, number: int) -> None:
        """Raises ValueError if the page is damaged or too large."""
        width, height = self.sizes[number - 1]
        check_size(width, height, self.limits)

    def read(self, number: int, dpi: float | None = None) -> RenderedPage:
        """`dpi` draws a PDF's page again as it was drawn before."""
        self.check(number)
        if _stamp(self._path) != self._stamp:
            raise OSError(f"{self._name} changed while it was being read.")
        return self._decode(number - 1, dpi)

    def _decode(self, index: int, dpi: float | None) -> RenderedPage:
        raise NotImplementedError


class Pdf(PageFile):
    """Without a `dpi`, each page has its own."""

    def __init__(self, file: MediaFile, limits: Limits, dpi: float | None, password: str | None) -> None:
        super().__init__(file, limits)
        self._file = file
        self._dpi = dpi
        self._password = password
        with self._opened() as pdf:
            boxes = [_size_in_points(pdf, index) for index in range(len(pdf))]
        self._least_dpis = [dpi or (least_dpi(*box) if all(box) else 0) for box in boxes]
        self.sizes = list(map(_size_in_pixels, boxes, self._least_dpis))

    def check(self, number: int) -> None:
        self._check_size(self.sizes[number - 1], self._least_dpis[number - 1])

    def _check_size(self, size: Size, dpi: float) -> None:
        width, height = size
        if not width or not height:
            raise ValueError("The page is damaged or missing in the PDF.")
        subject = f"At {dpi:g} dpi the page is {width} x {height}, or {width * height:,} pixels"
        self.limits.enforce("max_image_pixels", width * height, subject, "lower the dpi")

    def _decode(self, index: int, dpi: float | None) -> RenderedPage:
        with self._opened() as pdf:
            page = pdf[index]
            text_page = page.get_textpage()
            text = text_page.get_text_range()
            refuse_placeholder(pdf, page, text)

            dpi = dpi or self._dpi or choose_dpi(page)
            self._check_size(_size_in_pixels(page.get_size(), dpi), dpi)
            image = draw_with_form(pdf, page, _scale_for(dpi))

            losses = list(page_losses(page, text_page, is_blank(image)))
            if index == 0:
                losses += document_losses(pdf)
            return RenderedPage(image, dpi, text, tuple(losses))

    @contextmanager
    def _opened(self) -> Iterator[pypdfium2.PdfDocument]:
        """Anew for each page, because an open document keeps the images and fonts of every page that it has drawn."""
        with PDFIUM_LOCK, self._file.reading("PDF"), _open_pdf(self._file, self._password) as pdf:
            yield pdf


class Tiff(PageFile):
    def __init__(self, file: MediaFile, limits: Limits) -> None:
        super().__init__(file, limits)
        self._file = file
        frames = self._list_frames()
        self._frame_indices = [index for index, frame in enumerate(frames) if frame.is_page]
        if not self._frame_indices:
            self._frame_indices = [0]
        self.sizes = [frames[index].size for index in self._frame_indices]

    def check(self, number: int) -> None:
        if self.sizes[number - 1] == DAMAGED_SIZE:
            raise ValueError("The TIFF is damaged or cut short here, so any later pages are missing too.")
        super().check(number)

    def _list_frames(self) -> list["_TiffFrame"]:
        """Damage after the first frame counts as one more page, so that the loss is reported."""
        frames = []
        try:
            with self._opened() as tiff:
                for _ in ImageSequence.Iterator(tiff):  # moves `tiff` to each frame
                    is_preview_or_mask = tiff.tag_v2.get(TIFF_SUBFILE_TYPE, 0) & TIFF_PREVIEW_OR_MASK
                    frames.append(_TiffFrame(_in_square_pixels(tiff), is_page=not is_preview_or_mask))
        except (OSError, ValueError):
            if not frames:
                raise
            frames.append(_TiffFrame(DAMAGED_SIZE, is_page=True))
        return frames

    def _decode(self, index: int, dpi: float | None) -> RenderedPage:
        with self._opened() as tiff:
            tiff.seek(self._frame_indices[index])
            image = as_shown(tiff)
            if image.size != self.sizes[index]:  # `resize` would copy it
                image = image.resize(self.sizes[index])
            return RenderedPage(image)

    @contextmanager
    def _opened(self) -> Iterator[TiffImageFile]:
        with self._file.reading("TIFF"), identify(self._file) as tiff, without_pillows_limit():
            yield cast(TiffImageFile, tiff)


class _TiffFrame(NamedTuple):
    size: Size
    is_page: bool


class OneImage(PageFile):
    def __init__(self, source: PageSource, limits: Limits) -> None:
        super().__init__(source if isinstance(source, MediaFile) else None, limits)
        self._picture = Picture(source, limits)
        self.sizes = [self._picture.size]

    def _decode(self, index: int, dpi: float | None) -> RenderedPage:
        rgb = self._picture.read()
        if rgb.dtype != np.uint8:
            rgb = (rgb * 255).round().astype(np.uint8)
        return RenderedPage(Image.fromarray(rgb))


def open_pages(source: PageSource, limits: Limits, dpi: float | None = None, password: str | None = None) -> PageFile:
    """The content tells the format. Only a PDF uses `dpi` and `password`."""
    if not isinstance(password, str | None):
        raise TypeError(f"password must be a string, not {type(password).__name__}.")
    if not is_file_source(source):
        return OneImage(source, limits)
    file = MediaFile.of(source, limits)
    file_format = _detect_format(file)
    if file_format == "PDF":
        return Pdf(file, limits, None if dpi is None else positive_number("dpi", dpi), password)
    if file_format == "TIFF":
        return Tiff(file, limits)
    return OneImage(file, limits)


def name_of(source: PageSource) -> str:
    """A path or a URL as it was given, less a URL's password and query, which may hold a key."""
    if not isinstance(source, str | os.PathLike) or is_url(source, ("data:",)):
        return ""
    if not is_url(source):
        return str(os.fspath(source))
    url = urlsplit(str(source))
    _, _, host = url.netloc.rpartition("@")
    return f"{url.scheme}://{host}{url.path}"


def _detect_format(file: MediaFile) -> str:
    """Pillow's name for an image's format, or "PDF"."""
    with file.reading("file"), file.open() as stream:
        head = stream.read(1024)
        if head.startswith(PDF_MARK):
            return "PDF"
        with identify(file) as image:
            if image is not None and image.format:
                return image.format
        if PDF_MARK in head:  # readers allow other bytes before the mark
            return "PDF"
        raise OSError("it is neither a PDF nor an image in a format that Pillow reads")


def _open_pdf(file: MediaFile, password: str | None) -> pypdfium2.PdfDocument:
    """First without the password: a PDF that only forbids printing or copying refuses one that is not its own."""
    for attempt in (None, password):
        try:
            return pypdfium2.PdfDocument(file.path or file.content, password=attempt)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_SECURITY:
                raise OSError("it is encrypted with a certificate or DRM. Save a copy without that.") from error
            if error.err_code != pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise OSError("it is damaged, incomplete or without pages. Download or export it again.") from error
    if password:
        raise OSError("it is encrypted, and the password is wrong.")
    raise OSError("it is encrypted. Give its password, with --password or password=.")


def _size_in_points(pdf: pypdfium2.PdfDocument, index: int) -> tuple[float, float]:
    try:
        width, height = pdf.get_page_size(index)
    except pypdfium2.PdfiumError:  # the other pages may be sound
        return DAMAGED_SIZE
    return width, height


def _size_in_pixels(points: tuple[float, float], dpi: float) -> Size:
    width, height = points
    return math.ceil(width * _scale_for(dpi)), math.ceil(height * _scale_for(dpi))


def _scale_for(dpi: float) -> float:
    """PDFium rounds sizes up, and a rounding error would make 8.5 inches at 150 dpi 1276 pixels."""
    return dpi / POINTS_PER_INCH * (1 - 1e-7)


def _in_square_pixels(frame: TiffImageFile) -> Size:
    """A page's size as it prints. A fax has half as many dots to the inch down the page as across it."""
    width, height = frame.size
    dpi = [float(each) for each in frame.info.get("dpi", (1, 1))]
    if frame.tag_v2.get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS:
        dpi.reverse()
    across, down = dpi
    if not 0 < across / MOST_STRETCH <= down <= across * MOST_STRETCH:
        return width, height
    if down > across:
        return round(width * (down / across)), height
    if across > down:
        return width, round(height * (across / down))
    return width, height


def _stamp(path: Path | None) -> tuple[int, int] | None:
    """Changes when the file does."""
    if path is None:
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
