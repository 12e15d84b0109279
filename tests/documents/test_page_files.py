"""A PDF's page is drawn as a viewer shows it, at a scale that suits it, and what cannot be drawn is named."""

import io

import numpy as np
import pypdfium2
import pytest
from PIL import Image
from support.drawn_pages import encrypted_pdf, grey_page, japanese_font, stream, write_pdf

from nemotron_h_vl.documents import Page, draw_boxes
from nemotron_h_vl.documents.page_files import open_pages
from nemotron_h_vl.media.limits import Limits

HELLO = "/FT/Tx/V(Hello)/DA(/Helv 12 Tf 0 g)"
FORM = "/AcroForm<</Fields[]/NeedAppearances true>>"
XFA = "/AcroForm<</Fields[]/XFA 5 0 R>>"
PLEASE_WAIT = "BT /F 4 Tf 5 50 Td (Please wait... If this message is not eventually replaced by the) Tj ET"


@pytest.fixture
def draw(tmp_path):
    def first_page(commands="", more="", size=(200, 100), dpi=None, **options):
        return read(write_pdf(tmp_path / "a.pdf", [(*size, commands, more)], **options), dpi=dpi)

    return first_page


def read(source, **options):
    return open_pages(source, Limits(), **options).read(1)


def ink(page):
    return int((np.asarray(page.image.convert("L")) < 128).sum())


def annotations(*entries, subtype="Widget"):
    boxes = (f"<</Subtype/{subtype}/Rect[10 {10 + 48 * i} 190 {40 + 48 * i}]{each}>>" for i, each in enumerate(entries))
    return f"/Annots[{''.join(boxes)}]"


def image_object(width, height, data=None, encoding="/ASCIIHexDecode"):
    entries = f"/Subtype/Image/Width {width}/Height {height}/ColorSpace/DeviceGray/BitsPerComponent 1/Filter{encoding}"
    return stream(data or "0f" * (-(-width // 8) * height), entries)


@pytest.mark.parametrize(
    ("points", "pixels"),
    [
        ((612, 792), (1275, 1650)),
        ((595, 842), (1240, 1755)),
        ((842, 595), (1755, 1240)),
        ((612, 1008), (1275, 2100)),
        ((420, 595), (875, 1240)),
        ((6944, 9248), (1538, 2048)),
        ((1191, 842), (1664, 1177)),
    ],
)
def test_paper_stays_at_150_dpi_and_a_larger_page_fits_the_model(draw, points, pixels):
    page = draw("BT /F 10 Tf 9 9 Td (a) Tj ET", size=points)
    assert page.image.size == pixels
    assert page.image.width == pytest.approx(points[0] * page.dpi / 72, abs=1)


@pytest.mark.parametrize(
    ("points", "scan", "commands", "pixels"),
    [
        ((180, 300), (1506, 2500), "180 0 0 300 0 0 cm /I Do", (1229, 2048)),
        ((180, 300), (600, 1000), "180 0 0 300 0 0 cm /I Do", (600, 1000)),
        ((300, 180), (600, 1000), "0 180 -300 0 300 0 cm /I Do", (1000, 600)),
        ((180, 300), (600, 1000), "180 0 0 300 0 0 cm /Group Do", (600, 1000)),
        ((180, 300), (600, 100), " ".join(f"q 180 0 0 30 0 {30 * i} cm /I Do Q" for i in range(10)), (600, 1000)),
        ((180, 300), (600, 1000), "18 0 0 30 0 0 cm /I Do", (375, 625)),
        ((180, 300), (60, 100), "180 0 0 300 0 0 cm /I Do", (375, 625)),
        ((612, 792), (1700, 2200), "612 0 0 792 0 0 cm /I Do", (1275, 1650)),
        ((180, 300), (8, 8), "0.25 0 0 0.25 0 0 cm BT /F 10 Tf 9 9 Td (a) Tj ET", (900, 1500)),
    ],
    ids=["fine", "native", "turned", "in a group", "in strips", "a logo", "coarse", "Letter", "small print"],
)
def test_a_small_page_keeps_the_detail_that_it_has(draw, points, scan, commands, pixels):
    group = stream("/I Do", "/Subtype/Form/BBox[0 0 1 1]/Resources<</XObject<</I 5 0 R>>>>")
    options = {"resources": "/XObject<</I 5 0 R/Group 6 0 R>>", "extras": [image_object(*scan), group], "size": points}
    assert draw(commands, **options).image.size == pixels
    assert draw(commands, dpi=72, **options).image.size == points


def test_boxes_are_drawn_at_the_scale_of_their_own_page(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [grey_page(1), grey_page(2, 6944, 9248)])
    rendered = open_pages(path, Limits()).read(2)
    page = Page.from_output("", *rendered.image.size, number=2, dpi=rendered.dpi)
    assert draw_boxes(path, page).size == (1538, 2048)


def test_the_crop_box_and_the_rotation_hold(draw):
    page = draw("100 0 50 50 re f", "/CropBox[100 0 200 50]/Rotate 90", dpi=72)
    assert np.asarray(page.image)[..., 0].tolist() == [[0] * 50] * 50 + [[255] * 50] * 50


def test_what_a_viewer_hides_is_not_drawn(draw):
    layer = {"resources": "/Properties<</L 5 0 R>>", "extras": ["<</Type/OCG/Name(a)>>"]}
    for state, is_drawn in (("ON", True), ("OFF", False)):
        catalog = f"/OCProperties<</OCGs[5 0 R]/D<</{state}[5 0 R]>>>>"
        assert bool(ink(draw("/OC /L BDC 0 0 9 9 re f EMC", catalog=catalog, **layer))) == is_drawn
    for flags, is_drawn in ((0, True), (2, False), (32, False)):
        assert bool(ink(draw(more=annotations(f"/IC[0]/F {flags}", subtype="Square")))) == is_drawn
        assert bool(ink(draw(more=annotations(f"{HELLO}/T(a)/F {flags}")))) == is_drawn


@pytest.mark.parametrize(
    "field",
    [f"{HELLO}/T(a)", HELLO, f"/Parent<<{HELLO}/T(a)>>", f"{HELLO}/T(a)/AP<</N 5 0 R>>"],
    ids=["named", "nameless", "inherited", "with an empty picture"],
)
def test_values_are_drawn_as_in_the_whole_form_when_the_acroform_is_lost(draw, field):
    empty = [stream("/Tx BMC EMC", "/Subtype/Form/BBox[0 0 180 30]")]
    whole = draw(more=annotations(f"{HELLO}/T(a)"), catalog=FORM)
    assert ink(whole) > 100
    assert draw(more=annotations(field), extras=empty).image.tobytes() == whole.image.tobytes()


def test_merged_copies_of_a_form_keep_their_own_values(draw):
    other = HELLO.replace("Hello", "Goodbye")
    apart = draw(more=annotations(f"{HELLO}/T(a)", f"{other}/T(b)"), catalog=FORM)
    assert draw(more=annotations(f"{HELLO}/T(a)", f"{other}/T(a)")).image.tobytes() == apart.image.tobytes()


def test_the_picture_of_a_value_outranks_the_value(draw):
    picture = stream("BT /F 9 Tf 2 2 Td ($1.00) Tj ET", "/Subtype/Form/BBox[0 0 180 30]")
    field = annotations(f"{HELLO}/T(a)/AP<</N 5 0 R>>")
    shown = draw(more=field, extras=[picture], catalog="/AcroForm<</Fields[]>>").image.tobytes()
    assert draw(more=field, extras=[picture]).image.tobytes() == shown
    assert draw(more=annotations(f"{HELLO}/T(a)")).image.tobytes() != shown


def test_a_dynamic_xfa_form_is_unread_and_a_static_one_is_read(draw):
    packet = [stream("<xdp/>")]
    for commands, catalog in ((PLEASE_WAIT, XFA), ("0 0 9 9 re f", f"{XFA}/NeedsRendering true")):
        with pytest.raises(ValueError, match="dynamic XFA form, which cannot be drawn"):
            draw(commands, catalog=catalog, extras=packet)
    filled = annotations(f"{HELLO}/T(a)")
    assert draw(more=filled, catalog=XFA, extras=packet).warnings == ()
    assert "out of date" in draw(more=filled, catalog=f"{XFA}/NeedsRendering true", extras=packet).warnings[0]
    assert draw(PLEASE_WAIT).text.startswith("Please wait... If")


@pytest.mark.parametrize("text", ["65E5672C", "65E5"])
def test_a_font_that_cannot_be_found_is_named(draw, text):
    page = draw(f"BT /F 20 Tf 10 50 Td <{text}> Tj ET", font=japanese_font())
    named = [warning for warning in page.warnings if "neither embedded nor installed: HeiseiMin-W3" in warning]
    assert len(named) == (0 if ink(page) else 1)  # this machine may have a font for Japanese


def test_glyphs_that_only_the_absent_font_knows_are_reported(draw):
    page = draw("BT /F 20 Tf 10 50 Td <00240025> Tj ET", font=japanese_font("Identity-H", "Identity"))
    assert "garbled" in page.warnings[0]


def test_text_that_is_not_missed_gets_no_warning(draw):
    assert draw("BT 3 Tr /F 20 Tf 10 50 Td <65E5672C> Tj ET", font=japanese_font()).warnings == ()
    assert draw("BT /F 20 Tf 10 50 Td <00410042> Tj ET", font=japanese_font()).warnings == ()
    for name in ("Arial", "Calibri", "Symbol", "ZapfDingbats"):
        font = f"<</Type/Font/Subtype/Type1/BaseFont/{name}>>"
        assert draw("BT /F 9 Tf 9 9 Td ( ) Tj 9 9 Td (a\\341 4) Tj ET", font=font).warnings == (), name


def test_a_text_box_is_drawn_or_quoted(draw):
    box = annotations("/Contents(Void)/DA(/Helv 12 Tf 0 g)", subtype="FreeText")
    for catalog in ("", FORM):
        page = draw(more=box, catalog=catalog)
        assert page.warnings == (() if ink(page) else ("A text box could not be drawn. It says: Void",))


def test_a_damaged_scan_is_not_taken_for_a_blank_page(draw):
    options = {"commands": "200 0 0 100 0 0 cm /I Do", "resources": "/XObject<</I 5 0 R>>"}
    assert "image is damaged" in draw(extras=[image_object(8, 8, "junk", "/JPXDecode")], **options).warnings[0]
    assert draw(extras=[image_object(8, 8, "ff" * 8)], **options).warnings == ()


def test_the_documents_in_a_portfolio_are_named(tmp_path):
    with pypdfium2.PdfDocument(write_pdf(tmp_path / "a.pdf", [grey_page(1)])) as pdf:
        for name in ("terms.pdf", "invoice.xml"):
            pdf.new_attachment(name).set_data(b"a")
        portfolio = io.BytesIO()
        pdf.save(portfolio)
    assert "were not read: terms.pdf. " in read(portfolio).warnings[0]


def test_a_password_opens_its_pdf_and_harms_no_other(tmp_path):
    locked = encrypted_pdf(tmp_path / "locked.pdf", 51, "sésame")
    assert read(locked, password="sésame").image.getpixel((0, 0)) == (51, 51, 51)
    for password, message in ((None, "Give its password"), ("other", "the password is wrong")):
        with pytest.raises(ValueError, match=message):
            read(locked, password=password)
    assert read(encrypted_pdf(tmp_path / "open.pdf", 51, ""), password="other").image.size == (150, 150)
    assert read(Image.new("L", (8, 8)), password="other").text == ""
