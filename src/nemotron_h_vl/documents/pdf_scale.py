"""The resolution at which a PDF's page is drawn, if the user names none."""

import ctypes
import math
from collections.abc import Iterable
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

POINTS_PER_INCH = 72
CANVAS = (1664, 2048)  # the widest and the tallest page that the model takes, in pixels
USUAL_DPI = 150
# A4, Letter and Legal, either way up, fill the canvas at a resolution between these. They stay at the usual one.
OFFICE_PAPER_DPI = (USUAL_DPI * 0.9, USUAL_DPI * 4 / 3)
SCAN_SHARE = 0.25  # of the page; images that cover less are illustrations
SMALL_PRINT = 12.5  # pixels to the em, which 6-point type has at the usual resolution


class Weighted(NamedTuple):
    value: float
    weight: float


def least_dpi(width: float, height: float) -> float:
    """For a page of this size in points, whatever is on it."""
    filling = _filling_dpi(width, height)
    return USUAL_DPI if filling >= OFFICE_PAPER_DPI[0] else _rounded_down(filling)


def choose_dpi(page: pypdfium2.PdfPage) -> float:
    """A page box says little about its content: scanners and converters write any size."""
    width, height = page.get_size()
    filling = _filling_dpi(width, height)
    if filling <= OFFICE_PAPER_DPI[1]:
        return least_dpi(width, height)
    needed = max(_scan_dpi(page), _small_print_dpi(page))
    return max(USUAL_DPI, _rounded_down(min(needed, filling)))


def _filling_dpi(width: float, height: float) -> float:
    return POINTS_PER_INCH * min(CANVAS[0] / width, CANVAS[1] / height)


def _rounded_down(dpi: float) -> float:
    return math.floor(dpi * 1000) / 1000


def _scan_dpi(page: pypdfium2.PdfPage) -> float:
    """A scan may be stored in strips, or as a coarse background under a sharp layer of text."""
    images = []
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        area = _area_scale(image)  # an image is a unit square
        if area:
            pixels_per_point = math.sqrt(math.prod(image.get_px_size()) / area)
            images.append(Weighted(pixels_per_point * POINTS_PER_INCH, area))
    return _highest_reached_by(images, SCAN_SHARE * math.prod(page.get_size()))


def _small_print_dpi(page: pypdfium2.PdfPage) -> float:
    """What makes half of the page's runs of text legible."""
    runs = []
    for text in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        font_size = ctypes.c_float()
        raw.FPDFTextObj_GetFontSize(text, font_size)
        points = abs(font_size.value) * math.sqrt(_area_scale(text))
        if points:
            runs.append(Weighted(SMALL_PRINT / points * POINTS_PER_INCH, 1))
    return _highest_reached_by(runs, len(runs) / 2)


def _highest_reached_by(items: Iterable[Weighted], weight: float) -> float:
    total = 0.0
    for item in sorted(items, reverse=True):
        total += item.weight
        if total >= weight:
            return item.value
    return 0


def _area_scale(item: pypdfium2.PdfObject | None) -> float:
    """Square points of the page for each square unit of the object, through the groups that hold it."""
    scale = 1.0
    while item is not None:
        matrix = item.get_matrix()
        scale *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        item = item.container
    return scale
