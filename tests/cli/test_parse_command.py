"""`parse` and its Python API against a stand-in server: files, pages, failures and resuming."""

import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin
from support.drawn_pages import answer, grey_page, grey_pdf, write_pdf
from support.parse_command import failing, greys, listing, saved

from nemotron_h_vl.cli.main import main
from nemotron_h_vl.documents import ServerParser, draw_boxes
from nemotron_h_vl.documents.page_files import PageFile

PROMPT = "</s><s><predict_bbox><predict_classes><output_markdown><predict_text_in_pic>"
ENCRYPTION = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"


def test_every_format_and_the_request(parse, vllm):
    table = "<x_0.0><y_0.0>\\begin{tabular}{cc}é & -1\\\\\\end{tabular}<x_0.5><y_0.5><class_Table>"
    vllm.on_page = lambda level: answer(table) if level == 20 else None
    formats = [f"--format={name}" for name in ("markdown", "html", "json", "csv")]
    assert parse("a.pdf", "--output=out/deep", "--draw", "--max-new-tokens=7", *formats) == (0, [10, 20, 30])
    assert "3/3" in parse.errors
    out = Path("out/deep")
    assert listing(out) == ["a.boxes", "a.html", "a.json", "a.md", "a.tables"]
    assert (out / "a.md").read_bytes().decode() == "grey 10\n\n| é | -1 |\n| --- | --- |\n\ngrey 30\n"
    assert (out / "a.tables/page-2-table-1.csv").read_bytes().decode() == "é,-1\r\n"
    document = saved(out / "a.json")
    assert (out / "a.html").read_bytes().decode() == document.to_html()
    assert (document.source, document.pages[2].blocks[0].box) == ("a.pdf", (15, 150, 135, 225))

    drawn = Image.open(out / "a.boxes/page-3.png")
    rows, columns = np.nonzero((np.asarray(drawn) != 30).any(2)[150:])  # below the label
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (15, 0, 135, 75)
    assert draw_boxes("a.pdf", document.pages[2]).tobytes() == drawn.tobytes()

    (message,) = vllm.body.pop("messages")
    assert message["content"][1] == {"type": "text", "text": PROMPT}
    special = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    assert vllm.body == {
        "model": "tiny",
        "temperature": 0,
        "repetition_penalty": 1.1,
        "max_tokens": 7,
        "stream": True,
        **special,
    }
    assert ServerParser(vllm.url).parse("a.pdf") == document


def test_pages_and_dpi(parse):
    write_pdf(Path("b.pdf"), [grey_page(1, 612, 792), grey_page(2), grey_page(3, more="/Rotate 90"), grey_page(4)])
    assert parse("b.pdf", "--format=json", "--pages=3-,1,3") == (0, [1, 3, 4])
    sizes = [(page.number, page.width, page.height) for page in saved("b.json").pages]
    assert sizes == [(1, 1275, 1650), (3, 300, 150), (4, 150, 300)]
    assert parse("b.pdf", "--format=json", "--pages=2", "--dpi=100", "--overwrite") == (0, [2])
    assert [(page.width, page.dpi, page.blocks[0].box) for page in saved("b.json").pages] == [
        (100, 100, (10, 100, 90, 150))
    ]


def test_a_filled_form_is_drawn(vllm, tmp_path):
    field = "/Annots[<</Subtype/Widget/FT/Tx/T(a)/V(a)/F 4/Rect[0 0 72 144]/MK<</BG[0]>>/DA(/F 9 Tf 1 g)>>]"
    form = write_pdf(
        tmp_path / "a.pdf", [grey_page(200, more=field)], catalog="/AcroForm<</Fields[]/NeedAppearances true>>"
    )
    ServerParser(vllm.url).parse(form)
    assert vllm.seen[0] < 100


def test_images_are_upright_and_a_tiff_has_pages(parse, vllm):
    photo = Image.new("L", (40, 20), 5)
    photo.putpixel((0, 19), 99)  # the bottom left, which the turn brings to the top left
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    photo.save("photo.png", exif=exif)
    with TiffImagePlugin.AppendingTiffWriter("scan.tif", new=True) as file:
        for level, tags in ((1, {}), (2, {254: 1}), (3, {274: 6})):  # the second is a thumbnail
            Image.new("L", (30, 10), level).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    assert parse("photo.png", "scan.tif", "--format=json") == (0, [1, 3, 99])
    pages = saved("photo.json").pages + saved("scan.json").pages
    assert [(page.number, page.width, page.height) for page in pages] == [(1, 20, 40), (1, 30, 10), (2, 10, 30)]
    for source in (Image.open("photo.png"), Path("photo.png").read_bytes()):
        assert ServerParser(vllm.url).parse(source).pages == pages[:1]


def test_a_fax_has_its_printed_shape_and_a_cut_tiff_keeps_its_first_pages(parse):
    first, *more = (Image.new("L", (100, 50), level) for level in (1, 2, 3))
    first.save("fax.tif", save_all=True, append_images=more, dpi=(204, 98), compression="tiff_lzw")
    Path("fax.tif").write_bytes(Path("fax.tif").read_bytes()[: Path("fax.tif").stat().st_size // 2 - 40])
    assert parse("fax.tif", "--format=json") == (1, [1])
    whole, cut = saved("fax.json").pages
    assert (whole.width, whole.height, "cut short" in cut.error) == (100, 104, True)


def test_a_long_name_is_written_and_a_failed_write_spares_the_other_files(parse, vllm):
    name = "文" * 83
    grey_pdf(Path(f"{name}.pdf"), 40)
    vllm.on_page = lambda level: Path("a.md").touch()
    assert parse("a.pdf", f"{name}.pdf", "--concurrency=1") == (1, [10, 20, 30, 40])
    assert (Path(f"{name}.md").read_text(), "a.md exists" in parse.errors) == (greys(40), True)


def test_a_url_is_named_after_its_path(parse, server):
    assert parse(f"{server.url}/a.pdf?key=secret", "--format=json", "--draw") == (0, [10, 20, 30])
    assert (saved("a.json").source, len(server.requests)) == (f"{server.url}/a.pdf", 1)


def test_inputs_with_one_stem_do_not_collide(parse):
    for level, name in enumerate(("a.png", "x/b.png", "y/B.png", "y/c.png")):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8), level).save(name)
    assert parse("a.pdf", "a.png", "x/b.png", "y/B.png", "--output=out", "y/c.png", "./a.png")[0] == 0
    wanted = {"a.pdf.md": greys(10, 20, 30), "a.png.md": greys(0), "x-b.png.md": greys(1), "y-B.png.md": greys(2)}
    assert {path.name: path.read_text() for path in Path("out").glob("[!.]*")} == wanted | {"c.md": greys(3)}


def test_nothing_is_overwritten_unasked(parse):
    Path("a.md").write_text("mine")
    assert (parse("a.pdf"), Path("a.md").read_text(), "--overwrite" in parse.errors) == ((1, []), "mine", True)
    assert (parse("a.pdf", "--overwrite")[0], Path("a.md").read_text()) == (0, greys(10, 20, 30))
    Path("a.boxes").mkdir()
    Image.new("L", (8, 8)).save("a.boxes/b.png")
    assert parse("a.pdf", "a.boxes/b.png", "--draw", "--overwrite") == (1, [])
    assert "would replace the input" in parse.errors


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (answer("Out of memory", status=500), "answered 500"),
        (answer("a", "abort"), "not a finished"),
        ((200, {}), "not a"),
    ],
)
def test_a_failed_page_is_marked_and_then_retried_alone(parse, vllm, reply, message):
    vllm.on_page = lambda level: reply if level == 20 else None
    grey_pdf(Path("b.pdf"), 40)
    assert parse("a.pdf", "b.pdf") == (1, [10, 20, 30, 40])
    assert ("a.pdf, page 2: " in parse.errors, message in parse.errors) == (True, True)
    first, note, last = Path("a.md").read_text().split("\n\n")
    assert (first, note[:18], last) == ("grey 10", "> **Page 2 failed:", "grey 30\n")
    vllm.on_page = failing()
    assert parse("a.pdf", "b.pdf") == (0, [20])
    assert (Path("a.md").read_text(), listing()) == (greys(10, 20, 30), ["a.md", "a.pdf", "b.md", "b.pdf"])


@pytest.mark.parametrize("change", ["edit", "--pages=2"])
def test_a_second_run_spares_an_output_that_it_would_not_complete(parse, vllm, change):
    vllm.on_page = failing(20)
    parse("a.pdf")
    if change == "edit":
        Path("a.md").write_text("mine")
    before = Path("a.md").read_text()
    assert (parse("a.pdf", *([] if change == "edit" else [change])), Path("a.md").read_text()) == ((1, []), before)


@pytest.mark.parametrize("change", ["file", "name", "weights", "--dpi=100", "--max-new-tokens=5", "damage"])
def test_pages_are_not_reused_after_a_change(parse, vllm, change):
    vllm.on_page = failing(20)
    parse("a.pdf")
    vllm.on_page = failing()
    if change == "file":
        grey_pdf(Path("a.pdf"), 30, 20, 10)
    elif change in ("name", "weights"):
        vllm.models[0]["id" if change == "name" else "root"] = "other"
    elif change == "damage":
        for path in Path(".nemotron-h-vl/pages").rglob("*.json"):
            path.write_text("")
    assert parse("a.pdf", "--overwrite", *([change] if change.startswith("-") else [])) == (0, [10, 20, 30])


@pytest.mark.slow
def test_a_killed_run_resumes(parse, vllm):
    grey_pdf(Path("b.pdf"), 40, 50, 60)
    words = ["a.pdf", "b.pdf", "--concurrency=1"]
    code = "from nemotron_h_vl.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, "parse", f"--server={vllm.url}", *words]) as process:
        vllm.on_page = lambda level: process.kill() if level == 50 else None
    assert (process.returncode, listing()) == (
        -signal.SIGKILL,
        ["a.md", "a.pdf", "b.pdf"],
    )
    vllm.on_page = failing()
    assert (parse(*words), "Resuming: 4 of 6" in parse.errors) == ((0, [50, 60]), True)
    assert Path("a.md").read_text() + "\n" + Path("b.md").read_text() == greys(10, 20, 30, 40, 50, 60)


def test_a_file_that_changes_midway_fails_its_later_pages(parse, vllm):
    vllm.on_page = lambda level: os.utime("a.pdf", (1, 1))
    assert (parse("a.pdf", "--concurrency=1"), "changed while" in parse.errors) == ((1, [10]), True)


@pytest.mark.parametrize("concurrency", [1, 3])
def test_so_many_pages_are_in_memory_and_on_the_server_at_once(parse, vllm, monkeypatch, concurrency):
    barrier, read, images, alive = threading.Barrier(concurrency, timeout=30), PageFile.read, [], []

    def wait_for_the_others(level):
        barrier.wait()

    def counted_read(*args):
        images.append(weakref.ref(image := read(*args)))
        alive.append(sum(each() is not None for each in images))
        return image

    monkeypatch.setattr(PageFile, "read", counted_read)
    vllm.on_page = wait_for_the_others
    grey_pdf(Path("b.pdf"), *range(8))
    grey_pdf(Path("c.pdf"), 8)
    assert parse("b.pdf", "c.pdf", f"--concurrency={concurrency}") == (0, list(range(9)))
    assert (max(alive), Path("b.md").read_text()) == (concurrency, greys(*range(8)))


def test_a_cut_off_page_is_kept_with_a_warning(parse, vllm):
    vllm.on_page = lambda level: answer("<x_0.1><y_0.1>The be", "length")
    assert parse("a.pdf", "--pages=2", "--format=json")[0] == 0
    assert "warning: a.pdf, page 2 was cut off" in parse.errors
    with pytest.warns(UserWarning, match="Page 2 was cut off"):
        document = ServerParser(vllm.url).parse("a.pdf", pages=[2])
    assert (document, document.pages[0].blocks[0].text) == (saved("a.json"), "<x_0.1><y_0.1>The be")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_pdf(path, [grey_page(1)], trailer=ENCRYPTION), "'bad.pdf': it is encrypted"),
        (lambda path: path.write_bytes(Path("a.pdf").read_bytes()[:200]), "'bad.pdf': it is damaged"),
        (lambda path: path.write_text("Not found"), "neither a PDF nor an image"),
        (lambda path: None, "No such file"),
        (
            lambda path: write_pdf(path, [grey_page(1, 14400, 14400)]),
            "30000 x 30000, or 900,000,000 pixels, and the limit is 256,000,000. Raise --max-image-pixels, or lower",
        ),
    ],
)
def test_a_bad_file_is_named_before_any_page_is_sent_and_stops_no_other(parse, write, message):
    write(Path("bad.pdf"))
    assert parse("bad.pdf", "--dpi=150") == (1, [])
    assert message in parse.errors
    assert parse("bad.pdf", "a.pdf", "--dpi=150") == (1, [10, 20, 30])
    assert (Path("a.md").exists(), Path("bad.md").exists()) == (True, False)


def test_a_page_that_is_too_large_or_damaged_fails_alone(parse):
    path = write_pdf(Path("b.pdf"), [grey_page(1), grey_page(2, 144), grey_page(3)])
    path.write_bytes(path.read_bytes().replace(b" 7 0 R]", b" 9 0 R]"))
    assert parse("b.pdf", "--max-image-pixels=50000", "--format=json", "--draw") == (1, [1])
    assert [(page.error or "")[:19] for page in saved("b.json").pages] == [
        "",
        "At 150 dpi the page",
        "The page is damaged",
    ]
    assert listing("b.boxes") == ["page-1.png"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.png", "--dpi=100"], "--dpi is for PDFs"),
        (["a.pdf", "--pages=2-9999999999"], "no page 4 in 'a.pdf'"),
        (["a.pdf", "--pages=5-"], "no page 5"),
        (["a.pdf", "--served-model-name=other"], "serves ['tiny'], and not 'other'"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(parse, words, message):
    Image.new("L", (8, 8)).save("a.png")
    assert (parse(*words), message in parse.errors) == ((1, []), True)


@pytest.mark.parametrize(
    "flags",
    [
        *(["--server=unused", flag] for flag in ("--model=a", "--dtype=float32", "--mtp", "--no-mtp", "--break-loops")),
        *([flag] for flag in ("--concurrency=2", "--timeout=1", "--served-model-name=a", "--pages=0", "--pages=3-2")),
    ],
)
def test_wrong_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["parse", "absent.pdf", *flags])
    assert flags[-1].partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_api_refuses_what_it_would_ignore(vllm):
    parser, image = ServerParser(vllm.url), Image.new("L", (8, 8))
    for options, message in (
        ({"dpi": 72}, "for PDFs"),
        ({"pages": [0]}, "1 or more"),
        ({"pages": 1}, "a list"),
        ({"max_frames": 1}, "not an option"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            parser.iter_pages(image, **options)
    with pytest.raises(ValueError, match="was parsed at 8 x 8"):
        draw_boxes(Image.new("L", (9, 8)), *parser.iter_pages(image))
