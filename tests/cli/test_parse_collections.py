"""`parse` on a collection that grows: folders, second runs, saved pages, and a server that goes away."""

import shutil
import time
from pathlib import Path

import pytest
from PIL import Image
from support.drawn_pages import answer, encrypted_pdf, grey_pdf, grey_server, japanese_font, write_pdf
from support.parse_command import failing, greys, listing, runner, saved

from nemotron_h_vl.cli.main import main
from nemotron_h_vl.documents import Document, ServerParser, pdf_losses


def put(name, *levels):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".pdf":
        return grey_pdf(path, *levels)
    return Image.new("L", (8, 8), *levels).save(path)


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in Path(folder).rglob("*.md")}


def interrupt_at(vllm, monkeypatch, level):
    """Ctrl-C comes when this page is next."""
    transcribe = ServerParser._transcribe

    def interrupted(parser, page):
        if page.image.getpixel((0, 0))[0] == level:
            monkeypatch.setattr(ServerParser, "_transcribe", transcribe)
            raise KeyboardInterrupt
        return transcribe(parser, page)

    monkeypatch.setattr(ServerParser, "_transcribe", interrupted)


def test_a_folder_is_mirrored_and_a_second_run_reads_what_is_new_or_changed(parse):
    put("in/a.pdf", 1, 2)
    put("in/2024/día 1/B.PDF", 3)
    put("in/.cache/c.pdf", 4)
    Path("in/._a.pdf").write_text("a resource fork")
    Path("in/notes.docx").write_text("a")
    assert parse("in", "--output=out") == (0, [1, 2, 3])
    assert "Skipping in/notes.docx: " in parse.errors
    wanted = {"a.pdf.md": greys(1, 2), "2024/día 1/B.PDF.md": greys(3)}
    assert tree("out") == wanted

    written = Path("out/a.pdf.md").stat().st_ino
    put("in/a.png", 5)
    put("in/2024/día 1/B.PDF", 6)
    assert parse("in/", "--output=out") == (0, [5, 6])
    assert tree("out") == wanted | {"a.png.md": greys(5), "2024/día 1/B.PDF.md": greys(6)}
    assert (Path("out/a.pdf.md").stat().st_ino, "Up to date: 1 of 3 files" in parse.errors) == (written, True)


def test_outputs_within_the_folder_are_not_taken_for_inputs(parse):
    words = [".", "--draw", "--format=json", "--format=markdown"]
    assert parse(*words) == (0, [10, 20, 30])
    assert (parse(*words), parse.errors) == ((0, []), "Up to date: 1 of 1 files\n")


def test_several_folders_keep_their_names(parse):
    put("x/a.pdf", 1)
    put("y/a.pdf", 2)
    put("y/x/a.pdf", 3)
    assert (parse("x", "y/x"), "the same names" in parse.errors) == ((1, []), True)
    assert parse("x", "y", "--output=out")[0] == 0
    assert tree("out") == {"x/a.pdf.md": greys(1), "y/a.pdf.md": greys(2), "y/x/a.pdf.md": greys(3)}
    Path("empty").mkdir()
    assert (parse("empty"), "no PDF or image in empty" in parse.errors) == ((1, []), True)


def test_an_edited_output_is_kept_and_stops_no_other_file(parse):
    parse("a.pdf")
    Path("a.md").write_text("mine")
    put("b.pdf", 1)
    assert parse("a.pdf", "b.pdf") == (0, [1])
    put("a.pdf", 2)
    put("b.pdf", 3)
    assert (parse("a.pdf", "b.pdf"), "a.md exists and has been edited" in parse.errors) == ((1, [3]), True)
    assert tree(".") == {"a.md": "mine", "b.md": greys(3)}


def test_an_edit_made_during_the_run_is_kept(parse, vllm):
    parse("a.pdf")
    put("a.pdf", 1)
    vllm.on_page = lambda level: Path("a.md").write_text("mine") and None
    assert (parse("a.pdf"), parse("a.pdf"), tree(".")) == ((1, [1]), (1, []), {"a.md": "mine"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x/a.pdf"], "from another file, a.pdf"),
        (["a.pdf", "--dpi=72"], "other settings"),
        (["a.pdf", "--pages=1"], ""),
    ],
)
def test_an_output_is_not_replaced_by_something_else(parse, words, message):
    parse("a.pdf")
    put("x/a.pdf", 1)
    assert (parse(*words), message in parse.errors, tree(".")) == ((1, []), True, {"a.md": greys(10, 20, 30)})


def test_no_page_is_read_twice(parse):
    assert parse("a.pdf", "--pages=2") == (0, [20])
    shutil.copy("a.pdf", "copy.pdf")
    assert parse("a.pdf", "copy.pdf") == (0, [10, 30])
    Path("copy.pdf").rename("moved.pdf")
    Path("a.md").unlink()
    for words in (["a.pdf", "--format=html"], ["moved.pdf"], ["a.pdf", "--mark-pages"], ["a.pdf", "--overwrite"]):
        assert parse(*words) == (0, [])
    assert tree(".") == dict.fromkeys(["a.md", "copy.md", "moved.md"], greys(10, 20, 30))
    assert "grey 30" in Path("a.html").read_text()


def test_a_collection_can_be_moved_with_its_outputs(parse):
    put("old/in/a.pdf", 1)
    parse("old/in", "--output=old/out")
    Path("old").rename("new")
    put("new/in/a.pdf", 2)
    assert (parse("new/in", "--output=new/out"), tree("new/out")) == ((0, [2]), {"a.pdf.md": greys(2)})


def test_a_folder_can_be_renamed_without_its_outputs(parse):
    put("old/a.pdf", 1)
    parse("old", "--output=out")
    Path("old").rename("new")
    assert parse("new", "--output=out") == (0, [])
    put("new/a.pdf", 2)
    assert (parse("new", "--output=out"), tree("out")) == ((0, [2]), {"a.pdf.md": greys(2)})


def test_a_look_into_a_folder_is_no_edit(parse):
    parse("a.pdf", "--draw")
    Path("a.boxes/.DS_Store").write_text("the window's size")
    Path("a.boxes/Thumbs.db").write_text("previews")
    put("a.pdf", 1)
    assert (parse("a.pdf", "--draw"), listing("a.boxes")) == ((0, [1]), ["page-1.png"])
    Path("a.boxes/.notes").write_text("mine")
    put("a.pdf", 2)
    assert (parse("a.pdf", "--draw"), "has been edited" in parse.errors) == ((1, []), True)


@pytest.mark.parametrize("output", ["a.pdf", "a.pdf/out"])
def test_a_file_is_no_place_for_outputs(parse, output):
    assert (parse("a.pdf", f"--output={output}"), "a.pdf is a file" in parse.errors) == ((1, []), True)


def test_other_runs_leave_the_pages_of_an_interrupted_one(parse, vllm, monkeypatch):
    name = "r" * 50
    put(f"{name}1.pdf", 1, 2, 3, 4)
    put(f"{name}2.pdf", 5)
    interrupt_at(vllm, monkeypatch, 4)
    assert parse(f"{name}1.pdf", "--concurrency=1") == (130, [1, 2, 3])
    assert (parse(f"{name}1.pdf", "--pages=1"), parse(f"{name}2.pdf")) == ((0, []), (0, [5]))
    assert (parse(f"{name}1.pdf"), Path(f"{name}1.md").read_text()) == ((0, [4]), greys(1, 2, 3, 4))


def test_a_saved_document_is_written_out_without_a_model(parse, capsys):
    parse("a.pdf", "--format=json", "--format=markdown")
    Path("a.json").write_text("\ufeff" + Path("a.json").read_text(), newline="\r\n")
    assert main(["parse", "a.json", "--format=html", "--format=markdown", "--mark-pages", "--draw"]) == 0
    assert "grey 30" in Path("a.html").read_text()
    assert Path("a.md").read_text().startswith("<!-- page 1 -->\n\ngrey 10")
    assert listing("a.boxes") == ["page-1.png", "page-2.png", "page-3.png"]
    Path("a.pdf").unlink()
    assert main(["parse", "a.json", "--pages=2-", "--output=out"]) == 0
    assert tree("out") == {"a.md": greys(20, 30)}

    Path("other.json").write_text("{}")
    Path("merged.json").write_text(Document(pages=saved("a.json").pages * 2).to_json())
    for words, message in (
        (["a.json", "--pictures"], "need a.pdf"),
        (["a.json", "--dpi=72"], "has been read"),
        (["a.json", "--model=other"], "--model is for reading"),
        (["a.json", "--no-stop-loops"], "--no-stop-loops is for reading"),
        (["a.json", "--pages=4"], "no page 4"),
        (["merged.json"], "has page 1 more than once"),
        (["a.json", "--format=json", "--overwrite"], "would replace the input"),
        (["other.json"], "'other.json': The JSON lacks"),
    ):
        assert (main(["parse", *words]), message in capsys.readouterr().err) == (1, True)


def test_a_saved_document_finds_its_own_original_from_another_folder(parse, monkeypatch, tmp_path):
    put("x/a.pdf", 1)
    monkeypatch.chdir("x")
    parse("a.pdf", "--format=json")
    monkeypatch.chdir(tmp_path)  # which has another a.pdf
    assert main(["parse", "x/a.json", "--draw"]) == 0
    assert Image.open("a.boxes/page-1.png").getpixel((0, 0)) == (1, 1, 1)


def test_the_work_for_a_file_does_not_grow_with_the_batch(parse, monkeypatch):
    resolve = Path.resolve
    calls = []
    monkeypatch.setattr(Path, "resolve", lambda path: calls.append(1) or resolve(path))

    def resolutions(count):
        for index in range(count):
            put(f"in{count}/{index}.png", 1)
        parse(f"in{count}", f"--output=out{count}")
        calls.clear()
        assert parse(f"in{count}", f"--output=out{count}", "--overwrite") == (0, [])
        return len(calls)

    assert resolutions(30) <= 10 * resolutions(3)


def test_in_a_batch_each_file_gives_the_pages_that_it_has(parse):
    put("b.pdf", 1)
    put("c.pdf", 2, 3)
    assert parse("a.pdf", "b.pdf", "c.pdf", "--pages=2-9999999999") == (0, [3, 20, 30])
    assert (tree("."), "b.pdf has none" in parse.errors) == ({"a.md": greys(20, 30), "c.md": greys(3)}, True)


def test_a_password_comes_from_the_flag_or_the_environment(parse, monkeypatch):
    encrypted_pdf(Path("b.pdf"), 51, "secret")
    assert (parse("b.pdf"), "--password" in parse.errors) == ((1, []), True)
    assert parse("a.pdf", "b.pdf", "--password=secret") == (0, [10, 20, 30, 51])
    monkeypatch.setenv("NEMOTRON_H_VL_PDF_PASSWORD", "secret")
    assert parse("b.pdf", "--draw") == (0, [])
    assert not any(b"secret" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "first", [answer("", status=429), answer(["<x_0", {"error": {"code": 500}}]), answer("<x_0.1>", None)]
)
def test_a_passing_failure_is_retried_from_the_start_of_the_page(parse, vllm, monkeypatch, first):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    replies = [first]
    vllm.on_page = lambda level: replies.pop() if replies else None
    assert (parse("a.pdf", "--pages=1", "--retries=1"), tree(".")) == ((0, [10, 10]), {"a.md": greys(10)})


def test_a_stream_that_trickles_on_times_out(parse, vllm):
    vllm.on_page = lambda level: answer(time.sleep(0.02) or f"{n} " for n in range(500))
    assert (parse("a.pdf", "--pages=1", "--timeout=1"), "no answer in 1 seconds" in parse.errors) == ((1, [10]), True)


def test_a_server_that_keeps_failing_is_left_alone_and_new_pages_go_first_next_time(parse, vllm):
    put("b.pdf", *range(40, 60))
    vllm.on_page = failing(*range(40, 48))
    assert parse("a.pdf", "b.pdf", "--concurrency=1") == (1, [10, 20, 30, 40, 41, 42, 43, 44])
    assert ("no more are sent" in parse.errors, tree(".")) == (True, {"a.md": greys(10, 20, 30)})
    assert set(parse("b.pdf", "--concurrency=1")[1]) > set(range(48, 60))
    vllm.on_page = failing()
    assert (parse("b.pdf"), Path("b.md").read_text()) == ((0, [*range(40, 48)]), greys(*range(40, 60)))


def test_in_python_the_pages_that_a_failing_server_never_got_are_marked(vllm, tmp_path):
    vllm.on_page = failing(*range(2, 30))
    parser = ServerParser(vllm.url, retries=0, concurrency=2)
    pages = sorted(parser.iter_pages(grey_pdf(tmp_path / "a.pdf", *range(1, 30))), key=lambda page: page.number)
    assert ([page.error is None for page in pages], len(vllm.seen) < 15) == ([True] + [False] * 28, True)


def test_saved_pages_are_written_out_after_the_server_is_gone(parse, capsys):
    with grey_server() as gone:
        parse = runner(gone, capsys)
        parse("a.pdf")
    assert (parse("a.pdf", "--format=json"), len(saved("a.json").pages)) == ((0, []), 3)
    put("b.pdf", 1)
    assert (parse("b.pdf"), "gave no answer" in parse.errors) == ((1, []), True)


def test_a_page_that_lacked_its_font_is_read_again_once_it_has_it(parse, monkeypatch):
    commands = "0 g 0 0 72 72 re f BT /F 20 Tf 9 9 Td <00240025> Tj ET"
    write_pdf(Path("b.pdf"), [(72, 72, commands, "")], font=japanese_font("Identity-H", "Identity"))
    assert (parse("b.pdf"), "b.pdf, page 1: Text is missing" in parse.errors) == ((0, [0]), True)
    assert (parse("b.pdf"), "HeiseiMin-W3" in Path("b.md").read_text()) == ((0, []), True)
    monkeypatch.setattr(pdf_losses, "_missing_fonts", lambda page, text_page: [])
    assert (parse("b.pdf"), Path("b.md").read_text()) == ((0, [0]), greys(0))
