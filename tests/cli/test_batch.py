"""`batch` with a model in this process."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import torch
from PIL import Image
from support import chat_inputs, clip, data_url, encoded, picture, says
from support.drawn_pages import grey_pdf
from support.video_samples import write_video

from nemotron_h_vl import NemotronH_Nano_VL_V2, demo
from nemotron_h_vl.checkpoints.memory import free_memory
from nemotron_h_vl.cli import batch_local
from nemotron_h_vl.cli.batch_results import locked
from nemotron_h_vl.cli.main import main

OUTPUT = Path("out.jsonl")
LENGTH = 4


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


@pytest.fixture
def batch(published, capsys):
    """Returns stderr."""

    def run(*arguments, status=0):
        flags = [f"--model={published}", f"--output={OUTPUT}", f"--max-new-tokens={LENGTH}"]
        code = main(["batch", *flags, *arguments])
        shown = capsys.readouterr()
        assert (code, shown.out) == (status, ""), shown.err
        return shown.err

    return run


@pytest.fixture
def calls(monkeypatch):
    """The attention mask of each call of `generate`, which first goes to `calls.check`."""

    class Calls(list):
        def check(self, mask):
            pass

    seen = Calls()
    generate = NemotronH_Nano_VL_V2.generate

    def noting(self, **options):
        seen.check(options["attention_mask"])
        seen.append(options["attention_mask"])
        return generate(self, **options)

    monkeypatch.setattr(NemotronH_Nano_VL_V2, "generate", noting)
    return seen


@pytest.fixture
def alone(model, processor):
    """What `generate` answers to one chat."""

    def answer(*messages, **options):
        inputs = chat_inputs(processor, list(messages), **options)
        tokens = model.generate(**inputs, max_new_tokens=LENGTH)[0, inputs.input_ids.shape[1] :]
        return processor.decode(tokens).strip(), inputs.input_ids.shape[1]

    return answer


def rows():
    return [json.loads(line) for line in OUTPUT.read_bytes().splitlines()]


def sources():
    return sorted(Path(row["source"]).name for row in rows())


def write_pictures(count):
    for number in range(count):
        picture(number, 64, 64).save(f"in/{number}.png")
    return [f"{number}.png" for number in range(count)]


def test_each_file_and_page_gets_the_answer_that_it_gets_alone(batch, calls, alone):
    Path("in/deep/.hidden").mkdir(parents=True)
    parts = {}
    for number, name in enumerate(["a.png", "deep/b é.PNG", "deep/c.png", os.fsdecode(b"\xff.png")]):
        image = picture(number, 64 + 128 * (number % 2), 64)
        image.save(f"in/{name}", "PNG")
        parts[f"in/{name}", None] = {"type": "image", "image": image}
    parts["in/film.mp4", None] = {"type": "video", "video": write_video(Path("in/film.mp4"), list(clip(0, 64, 64, 4)))}
    grey_pdf(Path("in/book.pdf"), 0, 100, 200)
    for page, level in [(2, 100), (3, 200)]:
        parts["in/book.pdf", page] = {"type": "image", "image": Image.new("RGB", (72, 144), (level,) * 3)}
    for name in ("labels.csv", ".DS_Store", "deep/.hidden/d.png"):
        Path("in", name).write_text("Not a picture")

    shown = batch("What?", "in", "./in/a.png", "--pages=2-9", "--dpi=72")
    assert "Skipping 1 file(s)" in shown
    assert "7/7" in shown
    assert len(calls) <= 4
    assert all(mask.sum(1).min() >= 0.8 * mask.shape[1] for mask in calls)
    got = {(row["source"], row.get("page")): (row["answer"], row["prompt_tokens"]) for row in rows()}
    assert len(rows()) == 7
    assert got == {place: alone(says("user", part, "What?")) for place, part in parts.items()}


def test_a_bad_file_costs_one_row_and_is_tried_again(batch, calls):
    good = write_pictures(2)
    bad = {"empty.jpg": b"", "cut.png": encoded(picture(0, 64, 64))[:200], "text.mp4": b"Text", "cut.pdf": b"%PDF-1.4"}
    for name, content in bad.items():
        Path("in", name).write_bytes(content)
    assert "4 of 6 rows failed" in batch("What?", "in", status=1)
    failed = [row for row in rows() if "error" in row]
    assert sorted(Path(row["source"]).name for row in failed) == sorted(bad)
    assert all(row["source"] in row["error"] and "answer" not in row for row in failed)

    picture(5, 64, 64).save("in/cut.png")
    grey_pdf(Path("in/cut.pdf"), 0, 9)
    picture(6, 64, 64).save("in/new.png")
    Path("in/empty.jpg").unlink()
    batch("What?", "in", status=1)
    assert sources() == sorted([*good, "cut.png", "cut.pdf", "cut.pdf", "new.png", "text.mp4"])
    assert sum(map(len, calls)) == 6


def test_a_run_that_was_stopped_anywhere_goes_on_without_a_second_answer(batch, calls):
    names = write_pictures(5)

    def interrupt(mask):
        if len(calls) == 2:
            assert len(rows()) == 4  # they are on disk already
            raise KeyboardInterrupt

    calls.check = interrupt
    batch("What?", "in", "--batch-size=2", status=130)
    del calls.check
    whole = OUTPUT.read_bytes()
    last = whole.rindex(b'{"source"')
    endings = {whole[: last + 3]: 2, whole[:-9] + bytes(9): 2, b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n")[:-2]: 1}
    for left, missing in endings.items():
        OUTPUT.write_bytes(left)
        calls.clear()
        batch("What?", str(Path("in").absolute()))
        assert (sources(), sum(map(len, calls))) == (names, missing)
    assert "Loading" not in batch("What?", "in")


def test_an_answer_is_replaced_if_its_file_has_changed_or_it_has_more_room(batch, calls):
    names = write_pictures(3)
    batch("What?", "in")
    picture(9, 64, 64).save("in/0.png")
    Path("in/1.png").write_bytes(b"")  # which loses no answer
    os.utime("in/2.png", (0, 0))
    assert "1 of them are cut off" in batch("What?", "in")
    batch("What?", "in/2.png", "--max-new-tokens=6")
    assert (list(map(len, calls)), sources()) == ([3, 1, 1], names)
    assert [row["completion_tokens"] for row in rows()] == [4, 4, 6]


def test_a_document_that_has_changed_keeps_none_of_its_old_pages(batch):
    grey_pdf(Path("in/book.pdf"), 0, 100, 200)
    batch("What?", "in")
    batch("What?", "in", "--pages=1")
    assert len(rows()) == 3
    grey_pdf(Path("in/book.pdf"), 50)
    batch("What?", "in")
    assert [row["page"] for row in rows()] == [1]


def test_a_chat_that_moves_to_another_line_takes_its_answer_along(batch, calls):
    def run(*texts, status=0):
        """The length of each line's prompt tells the chats apart."""
        lines = [json.dumps({"messages": [says("user", text)]}) if text else "{" for text in texts]
        Path("chats.jsonl").write_text("\n".join(lines))
        batch("chats.jsonl", status=status)
        return sorted((row["line"], row.get("prompt_tokens")) for row in rows())

    (_, one), (_, two), _ = run("A", "A B", "A B")
    assert one != two
    calls.clear()
    assert run(None, "A B", "A", "A B", status=1) == [(1, None), (2, two), (3, one), (4, two)]
    assert run("A B", "A") == [(1, two), (2, one)]
    assert not calls
    assert run("A", "A", "A B") == [(1, one), (2, one), (3, two)]
    assert list(map(len, calls)) == [1]


def test_rows_of_another_job_and_other_files_are_left_alone(batch):
    write_pictures(1)
    batch("What?", "in")
    before = OUTPUT.read_bytes()
    assert "'in' is not a question" in batch("in", "in", status=1)
    assert "another question, 'What?'" in batch("Why?", "in", status=1)
    assert "this run has demo" in batch("What?", "in", "--model=demo", status=1)
    assert "other flags" in batch("What?", "in", "--system=Be brief.", status=1)
    with locked(OUTPUT):
        assert "Another run" in batch("What?", "in", status=1)
    assert "would replace the input" in batch(str(OUTPUT), "--overwrite", status=1)
    assert OUTPUT.read_bytes() == before

    OUTPUT.write_text("My notes")
    assert "line 1 is not a row" in batch("What?", "in", status=1)
    assert OUTPUT.read_text() == "My notes"
    batch("Why?", "in", "--overwrite")
    assert [row["question"] for row in rows()] == ["Why?"]


def test_the_batch_is_halved_for_good_when_memory_runs_out(batch, calls):
    names = write_pictures(12)
    picture(0, 256, 192).save("in/large.png")
    tried = []

    def run_out(mask):
        tried.append(len(mask))
        if len(mask) > 2 or mask.shape[1] > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    calls.check = run_out
    shown = batch("What?", "in", "--batch-size=8", status=1)
    assert sorted(tried) == [1, *[2] * 6, 4, 8]
    assert sorted(Path(row["source"]).name for row in rows() if "answer" in row) == sorted(names)
    assert re.search("in/large.png: The machine ran out of memory. Lower --max-num-tiles", shown)


def test_little_free_memory_makes_batches_small(batch, calls, monkeypatch):
    write_pictures(3)
    monkeypatch.setattr(batch_local, "free_memory", lambda device: free_memory(device)._replace(size=0))
    batch("What?", "in")
    assert list(map(len, calls)) == [1, 1, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_chats(batch, calls, alone, encoding):
    image = picture(0, 64, 64)
    image.save("in/a.png")
    tools = [{"type": "function", "function": {"name": "look"}}]
    by_url = {"type": "image_url", "image_url": {"url": data_url(encoded(image))}}
    chats = {
        "path": {"messages": [says("user", {"type": "image", "path": "a.png"}, "What is it, <image>?")]},
        "url": {"messages": [says("user", by_url, "What is it, then, é?")]},
        "turns": {"messages": [says("system", "No."), says("user", "A"), says("assistant", "B"), says("user", "C")]},
        "tools": {"messages": [{"role": "user", "content": "Look."}], "tools": tools},
    }
    lines = [json.dumps({"id": name, **chat}, ensure_ascii=False) for name, chat in chats.items()]
    faults = {
        "{": "column 2",
        "[" * 100_000: "nested too deeply",
        lines[0]: "Line 1 has the same id",
        '{"messages": [{"role": "user", "content": 5}]}': "malformed",
        '{"messages": [{"role": "robot", "content": ""}]}': "Unknown role",
        '{"messages": [{"role": "assistant", "content": ""}]}': "ends with an answer",
        '{"messages": [{"role": "user", "content": [{"type": "image", "path": "b.png"}]}]}': "No such file",
        '{"messages": [{"role": "user", "content": ""}], "tools": [{"function": "look"}]}': "A tool is",
        '{"messages": [{"role": "user", "text": "What?"}]}': "needs content",
        '{"messages": [{"role": "user", "content": "What?", "images": ["a.png"]}]}': "the key 'images'",
        '{"messages": [], "max_tokens": 1}': "not 'max_tokens'",
    }
    Path("in/chats.jsonl").write_text("\r\n".join([*lines, "", *faults]), encoding=encoding)
    batch("in/chats.jsonl", status=1)
    errors = {row["line"]: row["error"] for row in rows() if "error" in row}
    assert [message in errors[line] for line, message in enumerate(faults.values(), 6)] == [True] * len(faults)
    assert not all(mask.all() for mask in calls)  # so padding is tested

    Path("in/chats.jsonl").write_text("\n".join(reversed(lines)), encoding="utf-8")
    assert "Loading" not in batch("in/chats.jsonl")
    os.chdir("in")
    wanted = {name: alone(*chat["messages"], tools=chat.get("tools")) for name, chat in chats.items()}
    os.chdir("..")
    assert {row["id"]: (row["answer"], row["prompt_tokens"]) for row in rows()} == wanted


def test_a_question_follows_each_chat_and_a_schema_holds_in_every_row(batch):
    schema = {"enum": ["Red", "Blue"]}
    Path("schema.json").write_text(json.dumps(schema))
    scene = {"type": "image", "path": str(demo.SCENE)}
    firsts = ["What shape is red?", "What shape is red? /no_think"]
    chats = [{"messages": [says("user", scene, text), says("assistant", "Circle.")]} for text in firsts]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    flags = ["--model=demo", "--schema=schema.json", "--thinking-budget=5", "--temperature=0", "--max-new-tokens=40"]
    batch("What colour is the square?", "chats.jsonl", str(demo.SCENE), *flags)
    reasonings = {row.get("line"): row.get("reasoning") for row in rows()}
    assert reasonings == {None: "I see a red circle", 1: "I see a red circle", 2: None}
    for row in rows():
        jsonschema.validate(row["parsed"], schema)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in"], "at least one INPUT"),
        (["a.jsonl", "in"], "without a QUESTION"),
        (["What?", "-"], "stdin"),
        (["What?", "in", "--output=-"], "such as answers.jsonl, not -"),
        (["What?", "in", "--output=answers.CSV"], "is a JSONL file"),
        (["What?", "in", "--retries=0"], "--retries needs --server"),
        (["What?", "in", "--server=http://127.0.0.1", "--fps=1"], "--fps is for a local model"),
    ],
)
def test_wrong_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["batch", "--output=out.jsonl", *arguments])
    assert message in capsys.readouterr().err
