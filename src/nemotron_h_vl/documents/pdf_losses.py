"""What a PDF holds that its drawn page does not show."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from nemotron_h_vl.documents.pdf_forms import appearance, entry, shown_annotations

Font = Any  # PDFium's handle

XFA_NOTICE = "If this message is not eventually replaced"  # Adobe's wording, under "Please wait..."
XFA_ADVICE = "Open it in Adobe Reader, print it to a PDF, and parse that."
INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)  # such as a scan's OCR layer
FLAT = 0.005  # the box of a character without a glyph is a line
IDEOGRAPH = 0x4E00  # "one", which fonts for Chinese, Japanese and Korean all have


def refuse_placeholder(pdf: pypdfium2.PdfDocument, page: pypdfium2.PdfPage, text: str) -> None:
    """A dynamic XFA form is laid out by the viewer. Its one stored page asks for a viewer that can."""
    form_type = pdf.get_formtype()
    if form_type not in (raw.FORMTYPE_XFA_FULL, raw.FORMTYPE_XFA_FOREGROUND):
        return
    has_fields = any(True for _ in shown_annotations(page, raw.FPDF_ANNOT_WIDGET))
    is_bare = form_type == raw.FORMTYPE_XFA_FULL and len(pdf) == 1 and not has_fields
    if is_bare or XFA_NOTICE in text:
        raise ValueError(f"The PDF is a dynamic XFA form, which cannot be drawn, so it was not read. {XFA_ADVICE}")


def document_losses(pdf: pypdfium2.PdfDocument) -> Iterator[str]:
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield f"The PDF is a dynamic XFA form, and its stored pages may be out of date. {XFA_ADVICE}"
    names = [pdf.get_attachment(index).get_name() for index in range(pdf.count_attachments())]
    documents = [name for name in names if name.lower().endswith(".pdf")]
    if documents:
        yield (
            f"The PDF holds other PDFs, as a portfolio does, and they were not read: {', '.join(documents):.200}. "
            "Save them with `pypdfium2 attachments FILE extract -o FOLDER`, and parse those."
        )


def page_losses(page: pypdfium2.PdfPage, text_page: pypdfium2.PdfTextPage, is_blank: bool) -> Iterator[str]:
    """For a page that has been drawn."""
    fonts = _missing_fonts(page, text_page)
    if fonts:
        yield (
            f"Text is missing or garbled, because a font is neither embedded nor installed: {', '.join(fonts)}. "
            "Install it, or one for its script, such as Noto CJK."
        )
    for box in shown_annotations(page, raw.FPDF_ANNOT_FREETEXT):
        if entry(box, b"Contents").strip() and not appearance(box):
            yield f"A text box could not be drawn. It says: {entry(box, b'Contents')}"
    # Decoding the images again is slow, so only a blank page is suspected.
    if is_blank and not all(map(_can_be_decoded, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))):
        yield "The page is blank because its image is damaged. Download or export the PDF again."


def _can_be_decoded(image: pypdfium2.PdfImage) -> bool:
    try:
        image.get_bitmap().close()
    except pypdfium2.PdfiumError:
        return False
    return True


def _missing_fonts(page: pypdfium2.PdfPage, text_page: pypdfium2.PdfTextPage) -> list[str]:
    """PDFium draws nothing for a character that the stand-in for a font lacks."""
    runs = [run for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]) if _font_to_find(run)]
    if not runs:
        return []
    missing = set()
    for run in runs:  # one that has no width is not among the page's characters
        left, _, right, _ = run.get_bounds()
        font = _font_to_find(run)
        if left == right and _lacks_ideographs(font):
            missing.add(_name_of(font))
    for index in range(text_page.count_chars()):
        if _is_lost(text_page, index):
            font = _font_to_find(raw.FPDFText_GetTextObject(text_page, index))
            if font:
                missing.add(_name_of(font))
    return sorted(missing)


def _font_to_find(run: Any) -> Font | None:
    """The font of a visible run of text, unless the PDF embeds it."""
    if not run or raw.FPDFTextObj_GetTextRenderMode(run) in INVISIBLE:
        return None
    font = raw.FPDFTextObj_GetFont(run)
    return font if raw.FPDFFont_GetIsEmbedded(font) == 0 else None


def _is_lost(text_page: pypdfium2.PdfTextPage, index: int) -> bool:
    if raw.FPDFText_HasUnicodeMapError(text_page, index) == 1:  # so only the font itself knows which glyph is meant
        return True
    code = raw.FPDFText_GetUnicode(text_page, index)
    if not 0x7F < code <= 0x10FFFF or not chr(code).isalnum():
        return False
    left, bottom, right, top = text_page.get_charbox(index)
    short_side, long_side = sorted([right - left, top - bottom])
    return bool(short_side <= FLAT * long_side)


def _lacks_ideographs(font: Font) -> bool:
    """Whether the PDF gives them their square cell in this font, and there is nothing to draw in it."""
    width = ctypes.c_float()
    raw.FPDFFont_GetGlyphWidth(font, IDEOGRAPH, 1, width)
    return width.value == 1 and not raw.FPDFFont_GetGlyphPath(font, IDEOGRAPH, 1)


def _name_of(font: Font) -> str:
    size = raw.FPDFFont_GetBaseFontName(font, None, 0)
    name = ctypes.create_string_buffer(size)
    raw.FPDFFont_GetBaseFontName(font, name, size)
    return name.value.decode(errors="replace")
