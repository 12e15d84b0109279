"""Draw a PDF's page with what was typed into its form."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pypdfium2
from PIL import Image
from pypdfium2 import raw

Annotation = Any  # PDFium's handle

SHOWS_SOMETHING = re.compile(r"Tj|TJ|Do|['\"]")  # the operators that draw text, or a group that may hold some
NOT_ON_SCREEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


def draw_with_form(pdf: pypdfium2.PdfDocument, page: pypdfium2.PdfPage, scale: float) -> Image.Image:
    """Not with pypdfium2's `init_forms`, which does nothing for pages that were split off or merged.

    They keep their fields, but the document has lost the /AcroForm that lists them.
    """
    _prepare_fields(page, has_form=pdf.get_formtype() != raw.FORMTYPE_NONE)
    with _form_filler(pdf, page) as filler:
        bitmap = page.render(scale=scale)
        raw.FPDF_FFLDraw(filler, bitmap, page, 0, 0, bitmap.width, bitmap.height, 0, raw.FPDF_ANNOT)
    image: Image.Image = bitmap.to_pil().convert("RGB")
    bitmap.close()
    return image


def shown_annotations(page: pypdfium2.PdfPage, subtype: int) -> Iterator[Annotation]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            is_shown = not raw.FPDFAnnot_GetFlags(annotation) & NOT_ON_SCREEN
            if is_shown and raw.FPDFAnnot_GetSubtype(annotation) == subtype:
                yield annotation
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def entry(annotation: Annotation, key: bytes) -> str:
    return _read_string(raw.FPDFAnnot_GetStringValue, annotation, key)


def appearance(annotation: Annotation) -> str:
    """Its drawing commands."""
    return _read_string(raw.FPDFAnnot_GetAP, annotation, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL)


def _prepare_fields(page: pypdfium2.PdfPage, has_form: bool) -> None:
    """Have PDFium draw each typed value that the file holds no picture of. Only the copy in memory changes."""
    for index, field in enumerate(shown_annotations(page, raw.FPDF_ANNOT_WIDGET)):
        is_typed = raw.FPDFAnnot_GetValueType(field, b"V") == raw.FPDF_OBJECT_STRING
        if not is_typed or raw.FPDFAnnot_HasKey(field, b"AS"):  # a checkbox has a state
            continue
        commands = appearance(field)
        if commands and (has_form or SHOWS_SOMETHING.search(commands)):
            continue
        # An empty picture was to be redrawn at the request of the lost /AcroForm.
        raw.FPDFAnnot_SetAP(field, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None)
        # PDFium skips a field without a name, and gives fields of one name, as merged copies have, one value.
        name = ctypes.create_string_buffer(f"unique field {index}\0".encode("utf-16-le"))
        raw.FPDFAnnot_SetStringValue(field, b"T", ctypes.cast(name, raw.FPDF_WIDESTRING))


@contextmanager
def _form_filler(pdf: pypdfium2.PdfDocument, page: pypdfium2.PdfPage) -> Iterator[Any]:
    settings = raw.FPDF_FORMFILLINFO(version=2)
    filler = raw.FPDFDOC_InitFormFillEnvironment(pdf, settings)
    raw.FORM_OnAfterLoadPage(page, filler)
    try:
        yield filler
    finally:
        raw.FORM_OnBeforeClosePage(page, filler)
        raw.FPDFDOC_ExitFormFillEnvironment(filler)


def _read_string(getter: Callable[..., int], *arguments: object) -> str:
    """PDFium gives the size first, and then fills a buffer with UTF-16."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")
