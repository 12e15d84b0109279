"""A loop is stopped and marked, with a local model and with a server, and a page that repeats itself is left whole."""

import itertools
import random

import pytest
import torch
from PIL import Image
from support import parse_checkpoints
from support.drawn_pages import answer, block, grey_server, tabular

from nemotron_h_vl.documents import Document, ModelParser, ServerParser
from nemotron_h_vl.documents.loops import is_looping, without_loop

PAGE = Image.new("L", (64, 16))
START = block("Menu", "Title") + "\n\n<x_0.1><y_0.5>"
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it rests for a while in the shade. "
LOOPS = {
    "a character": "0",
    "words": "ありがとう ",
    "a sentence": SENTENCE,
    "a line": "1 x TEA\n",
    "a row": "0 & 0\\\\\n",
    "a block": "a<x_0.2><y_0.6><class_Text>\n\n<x_0.1><y_0.5>",
}
TRUE_REPEATS = {
    "an empty grid": block(tabular(*[" & ".join(["\\mbox{}"] * 20)] * 70), "Table"),
    "equal rows": block(tabular(*["0 & 0"] * 240), "Table"),
    "a chart's rows": block("| a | b |\n|---|---|\n" + "| 0.0 | 0.0 |\n" * 200, "Chart"),
    "leaders": block("".join(f"Part {n} {'. ' * 150}{n}\n" for n in range(30)), "TOC"),
    "ruled lines": block(("\\_" * 80 + "\n\n") * 60),
    "filler": block("And more text. " * 100),
    "labels": "\n\n".join(block("Return to sender", box=(0.1, n / 100, 0.9, n / 100)) for n in range(90)),
}


@pytest.fixture(scope="module")
def vllm():
    with grey_server() as server:
        yield server


@pytest.mark.parametrize("unit", LOOPS.values(), ids=LOOPS)
def test_a_loop_is_noticed_early_and_cut_in_the_same_place_whenever_that_is(unit):
    text = START + unit * (20_000 // len(unit))
    noticed = next(end for end in range(0, len(text), 50) if is_looping(text[:end]))
    assert noticed < 2200
    (kept,) = {without_loop(text[:end]) for end in random.Random(0).sample(range(noticed, len(text)), 10)}
    assert text.startswith(kept)
    assert len(START + unit) - 20 < len(kept) <= len(START + unit * 2)


@pytest.mark.parametrize("text", TRUE_REPEATS.values(), ids=TRUE_REPEATS)
def test_what_fits_on_a_page_is_no_loop(text):
    assert not any(is_looping(text[:end]) for end in range(0, len(text), 97))


def test_long_rows_that_run_into_the_length_limit_are_a_loop_but_a_short_limit_is_not():
    row = f"{SENTENCE} & {SENTENCE}\\\\\n"
    assert without_loop(START + row * 140) == START + row * 2
    assert without_loop(START + row * 20) is None


def test_the_client_hangs_up_on_a_server_that_loops_without_end(vllm):
    vllm.on_page = lambda level: answer(itertools.chain([START], itertools.repeat("ha ", 10**6)))
    with pytest.warns(UserWarning, match="Page 1 was cut off where the model began to loop"):
        document = ServerParser(vllm.url).parse(PAGE)
    (page,) = document.pages
    assert (page.output, page.cut_off, page.looped, page.blocks[0].text) == (START + "ha ha ", True, True, "Menu")
    assert "began to loop" in document.to_markdown()
    assert Document.from_json(document.to_json()) == document


def test_a_loop_is_cut_if_the_server_does_not_stream_and_kept_if_asked(vllm, monkeypatch):
    text = START + "ha " * 9000
    vllm.on_page = lambda level: answer(text, "length")
    (kept,) = ServerParser(vllm.url, stop_loops=False).iter_pages(PAGE)
    assert (kept.output, kept.cut_off, kept.looped) == (text, True, False)
    monkeypatch.setattr(vllm, "streams", False)
    (cut,) = ServerParser(vllm.url).iter_pages(PAGE)
    assert (cut.output, cut.looped) == (START + "ha ha ", True)


def test_a_table_that_repeats_comes_whole_through_the_stream(vllm):
    vllm.on_page = lambda level: answer(TRUE_REPEATS["equal rows"])
    (page,) = ServerParser(vllm.url).parse(PAGE).pages
    assert page.blocks[0].table.rows == 240


@pytest.mark.parametrize("use_mtp", [False, True])
def test_a_local_model_is_stopped(use_mtp):
    config = parse_checkpoints.make_config(decoder_layers=1)
    model = parse_checkpoints.make_model(config)
    stuck = "<predict_no_text_in_pic>"  # a long token, so that few steps make a long text
    steps = []

    def prefer_one_token(module, inputs, logits):
        steps.append(1)
        return logits.index_fill(-1, torch.tensor([parse_checkpoints.IDS[stuck]]), 1e3)

    model.lm_head.register_forward_hook(prefer_one_token)
    parser = ModelParser(model, parse_checkpoints.make_processor(config), max_new_tokens=450, use_mtp=use_mtp)
    (page,) = parser.iter_pages(PAGE)
    assert (page.output, page.looped) == (stuck * 2, True)
    assert 80 < len(steps) < 150
