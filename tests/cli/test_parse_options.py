"""What `parse` makes of an answer: empty pages, pictures, the second pass and the flags for what is written."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import ROOT
from support.drawn_pages import answer, block, grey_pdf, tabular
from support.parse_command import failing, listing, saved

from nemotron_h_vl.cli.main import main
from nemotron_h_vl.client.openai import Client
from nemotron_h_vl.documents import RenderOptions, ServerParser, save_pictures

TABLE_BOX = (0.2, 0.3, 0.7, 0.8)  # in pixels: 100, 150, 350, 400
CROP = (78, 128, 372, 422)  # with 12 pixels and 4% of 250 on each side
FIRST_PASS = block("Sales", "Title", (0.2, 0.2, 0.7, 0.28)) + block(tabular("a & 7"), "Table", TABLE_BOX)


@pytest.fixture
def scan(parse):
    """The page reads as grey 1, and the crop of its table as grey 2."""
    pixels = np.random.default_rng(0).integers(3, 256, (500, 500, 3), np.uint8)
    pixels[0, 0] = 1
    pixels[CROP[1], CROP[0]] = 2
    Image.fromarray(pixels).save("my scan.png")
    return pixels


def test_a_blank_page_skips_the_model_and_an_empty_answer_is_marked(parse, vllm):
    grey_pdf(Path("b.pdf"), 255, 20, 30)
    vllm.on_page = lambda level: answer("\n") if level == 20 else None
    assert parse("b.pdf", "--format=json", "--format=markdown") == (0, [20, 30])
    assert [(page.width, len(page.warnings)) for page in saved("b.json").pages] == [(150, 0), (150, 1), (150, 0)]
    assert "b.pdf, page 2: The page is not blank" in parse.errors
    assert Path("b.md").read_text().startswith("> **Page 2: The page is not blank, but the model read nothing")


def test_a_file_without_any_answer_fails_unless_it_has_only_specks(parse, vllm):
    vllm.on_page = lambda level: answer("")
    sheet = Image.new("L", (1275, 1650), 250)
    ImageDraw.Draw(sheet).rectangle((9, 9, 12, 12), 0)
    sheet.save("specks.png")
    ImageDraw.Draw(sheet).text((99, 99), "Void", 0, font_size=20)
    sheet.save("word.png")
    assert (parse("specks.png"), Path("specks.md").read_text()) == ((0, [250]), "")
    assert (parse("word.png"), parse("word.png")) == ((1, [250]), (1, []))
    assert "read nothing" in Path("word.md").read_text()
    assert ("--overwrite" in parse.errors, "retries" in parse.errors) == (True, False)
    vllm.on_page = failing()
    assert (parse("word.png", "--overwrite"), Path("word.md").read_text()) == ((0, [250]), "grey 250\n")


def test_pictures_and_charts_are_saved_and_linked(parse, vllm, scan):
    output = block("a") + block("", "Picture", TABLE_BOX) + block("b", "Chart") + block("", "Picture", (0, 0, 0, 1))
    vllm.on_page = lambda level: answer(output)
    assert parse("my scan.png", "--pictures", "--format=markdown", "--format=html")[0] == 0
    assert listing("my scan.pictures") == ["page-1-chart-3.png", "page-1-picture-2.png"]
    assert np.array_equal(Image.open("my scan.pictures/page-1-picture-2.png"), scan[150:400, 100:350])
    markdown = Path("my scan.md").read_text()
    assert "![Picture](my%20scan.pictures/page-1-picture-2.png)" in markdown
    assert 'src="my%20scan.pictures/page-1-chart-3.png"' in Path("my scan.html").read_text()

    document = ServerParser(vllm.url).parse("my scan.png")
    links = save_pictures("my scan.png", document, "api/my scan.pictures")
    assert document.to_markdown(RenderOptions(pictures=links)) == markdown
    assert listing("api/my scan.pictures") == listing("my scan.pictures")
    with pytest.raises(ValueError, match="was parsed at 500 x 500"):
        save_pictures("a.pdf", document, "api")

    assert parse("my scan.png", "--pictures", "--leave-out=chart") == (0, [])
    assert listing("my scan.pictures") == ["page-1-picture-2.png"]


def test_the_flags_for_what_is_written(parse, vllm):
    panels = "<chart>\ntable[p1]:\n| a |\n|---|\n| 1 |\n\ntable[p2]:\n| b |\n|---|\n| 2 |\n</chart>"
    table = block(tabular("\\multicolumn{2}{c}{a}"), "Table")
    output = block("top", "Page-header") + table + block(panels, "Chart") + block("end", "Page-footer")
    vllm.on_page = lambda level: answer(output)
    flags = ["--leave-out=page-header,Chart", "--leave-out=page-footer", "--mark-pages", "--html-tables"]
    assert parse("a.pdf", "--pages=2", *flags)[0] == 0
    assert Path("a.md").read_text() == '<!-- page 2 -->\n\n<table>\n<tr><td colspan="2">a</td></tr>\n</table>\n'
    assert parse("a.pdf", "--pages=2", "--format=csv", "--leave-out=table") == (0, [])
    assert [Path("a.tables", name).read_text() for name in listing("a.tables")] == ["a\n1\n", "b\n2\n"]


@pytest.mark.parametrize(
    "flags", [["--leave-out=headers"], ["--format=json", "--mark-pages"], ["--format=html", "--html-tables"]]
)
def test_a_flag_that_would_change_nothing_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["parse", "absent.pdf", *flags])
    assert flags[-1].partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_second_pass_reads_a_crop_and_puts_its_blocks_in_place(parse, vllm, scan):
    margin = block("les", "Text", (0.1, 0.0, 0.9, 0.04))
    second = margin + block(tabular("a & 1"), "Table", (0.5, 0.5, 1.0, 1.0)) + block("n = 3", "Text", (0, 0, 0.5, 0.5))
    vllm.on_page = lambda level: answer(FIRST_PASS if level == 1 else second)
    assert parse("my scan.png", "--format=json") == (0, [1])
    assert parse("my scan.png", "--format=json", "--second-pass") == (0, [2])
    assert np.array_equal(vllm.image, scan[CROP[1] : CROP[3], CROP[0] : CROP[2]])
    (page,) = saved("my scan.json").pages
    assert [(each.text, each.box) for each in page.blocks] == [
        ("Sales", (100, 100, 350, 140)),
        (tabular("a & 1"), (225, 275, 372, 422)),
        ("n = 3", (78, 128, 225, 275)),
    ]
    assert parse("my scan.png", "--second-pass") == (0, [])
    for concurrency in (1, 2):
        assert ServerParser(vllm.url, second_pass=True, concurrency=concurrency).parse("my scan.png").pages == (page,)


@pytest.mark.parametrize(
    "reply",
    [
        answer(""),
        answer(block("a 1", box=TABLE_BOX)),
        answer(block(tabular("a & {1"), "Table", TABLE_BOX)),
        answer(block(tabular("a & 1"), "Table", TABLE_BOX), "length"),
    ],
    ids=["empty", "no table", "unparsed", "cut off"],
)
def test_the_first_reading_stands_unless_the_second_is_sound(parse, vllm, scan, reply):
    vllm.on_page = lambda level: answer(FIRST_PASS) if level == 1 else reply
    assert parse("my scan.png", "--second-pass") == (0, [1, 2])
    assert Path("my scan.md").read_text() == "# Sales\n\n| a | 7 |\n| --- | --- |\n"


def test_a_failed_second_pass_keeps_the_first_for_the_next_run(parse, vllm, scan):
    vllm.on_page = lambda level: failing(2)(level) or answer(FIRST_PASS)
    assert parse("my scan.png", "--second-pass") == (1, [1, 2])
    assert Path("my scan.md").read_text().startswith("# Sales\n\n| a | 7 |\n| --- | --- |\n\n> **Page 1: The second")
    vllm.on_page = failing()
    assert parse("my scan.png", "--second-pass") == (0, [2])
    assert Path("my scan.md").read_text() == "# Sales\n\n| a | 7 |\n| --- | --- |\n"


@pytest.mark.parametrize("is_up", [True, False])
def test_in_python_a_failed_second_pass_keeps_the_first(vllm, scan, monkeypatch, is_up):
    monkeypatch.setattr(Client, "_is_up", lambda client: is_up)
    vllm.on_page = lambda level: failing(2)(level) or answer(FIRST_PASS)
    with pytest.warns(UserWarning, match="second pass failed.*Out of memory"):
        (page,) = ServerParser(vllm.url, second_pass=True, retries=0).parse("my scan.png").pages
    assert (page.error, [each.text for each in page.blocks]) == (None, ["Sales", tabular("a & 7")])


def test_the_example_writes_the_files_that_two_benchmarks_score(parse, vllm, monkeypatch):
    Path("pdfs/table").mkdir(parents=True)
    grey_pdf(Path("pdfs/table/v1.2.pdf"), 1, 2)
    vllm.on_page = lambda level: answer(block("top", "Page-header") + block(tabular(f"{level}"), "Table"))
    parse("pdfs", "--output=parsed", "--format=json")
    for benchmark in ("olmocr", "parsebench"):
        monkeypatch.setattr(sys, "argv", ["", benchmark, "parsed", "scored"])
        runpy.run_path(str(ROOT / "examples" / "benchmark_files.py"), run_name="__main__")
    assert listing("scored/table") == ["v1.2.result.json", "v1.2_pg1_repeat1.md", "v1.2_pg2_repeat1.md"]
    table = "<table>\n<tr><td>2</td></tr>\n</table>\n"
    assert Path("scored/table/v1.2_pg2_repeat1.md").read_text() == table
    output = json.loads(Path("scored/table/v1.2.result.json").read_text())["output"]
    assert (output["example_id"], output["pages"][1]) == (
        "table/v1.2",
        {"page_index": 1, "markdown": f"top\n\n{table}"},
    )
