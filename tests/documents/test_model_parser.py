"""What makes `ModelParser` fast: batches with drawing ahead, and drafts from a PDF's text. Neither changes a page."""

import threading
from collections import deque

import pytest
import torch
from support import count_calls, parse_checkpoints
from support.drawn_pages import grey_page, write_pdf

from nemotron_h_vl.cli.main import main
from nemotron_h_vl.documents import ModelParser
from nemotron_h_vl.documents.page_batches import prepared_ahead

SENTENCE = "Most documents carry their own text, and the model copies it."
TABLE = r"<x_0.0><y_0.0>\begin{tabular}{c}a\end{tabular}<x_0.5><y_0.5><class_Table>"


@pytest.fixture
def model():
    model = parse_checkpoints.make_model()
    model.generation_config.max_new_tokens = 8
    return model


@pytest.fixture(scope="module")
def processor():
    return parse_checkpoints.make_processor()


def marked_page(level, width):
    _, height, commands, more = grey_page(level, width, 40)
    return width, height, f"{commands} 0 g 5 5 {level // 10} 20 re f", more


@pytest.fixture
def pdf(tmp_path):
    """Pages of different sizes. The third is blank."""
    pages = [marked_page(40, 72), marked_page(90, 100), (72, 72, "", ""), marked_page(160, 30), marked_page(220, 72)]
    return write_pdf(tmp_path / "pages.pdf", pages)


def pages_of(parser, pdf):
    return list(parser.iter_pages(pdf, dpi=72))


def watch_batches(model, monkeypatch, fail=lambda inputs: None):
    sizes, generate = [], model.generate

    def watched(**inputs):
        sizes.append(len(inputs["input_ids"]))
        fail(inputs)
        return generate(**inputs)

    monkeypatch.setattr(model, "generate", watched)
    return sizes


def dictate(model, processor, monkeypatch, text):
    """Every page reads as this."""
    ids, generate = processor.tokenizer.encode(text + "</s>", add_special_tokens=False), model.generate

    def force(written, scores):
        return scores.index_fill(1, torch.tensor([ids[written.shape[1] - 6]]), 1e4)

    model.generation_config.max_new_tokens = len(ids)
    monkeypatch.setattr(model, "generate", lambda **inputs: generate(**inputs, logits_processor=[force]))


def test_pages_that_end_at_different_times_equal_those_read_alone(model, processor, pdf, monkeypatch):
    first = pages_of(ModelParser(model, processor), pdf)[0].output
    early = processor.tokenizer.encode(first, add_special_tokens=False)[1]
    model.generation_config.sequence_bias = [[[early, 2], 1e3]]  # the end token follows it
    model.config.max_sequence_length = 20  # which cuts off the widest page
    alone = pages_of(ModelParser(model, processor), pdf)
    assert {page.cut_off for page in alone if page.output} == {False, True}
    sizes = watch_batches(model, monkeypatch)
    assert pages_of(ModelParser(model, processor, batch_size=3), pdf) == alone
    assert sizes == [2, 2]


def test_a_gpu_reads_batches_through_one_graph(cuda, model, processor, pdf, monkeypatch):
    alone = pages_of(ModelParser(model, processor), pdf)
    sizes = watch_batches(model.cuda(), monkeypatch)
    parser = ModelParser(model, processor, on_progress=lambda progress: None)
    assert [pages_of(parser, pdf) for _ in range(2)] == [alone] * 2
    assert (sizes, model.decoder.graph_slot.captures) == ([4, 4], 1)


def test_an_error_in_a_batch_costs_only_its_page(model, processor, pdf, monkeypatch):
    alone = pages_of(ModelParser(model, processor), pdf)

    def fail(inputs):
        if 100 in inputs["content_sizes"][:, 1]:
            raise RuntimeError("This page is cursed.")

    watch_batches(model, monkeypatch, fail)
    first, failed, *rest = pages_of(ModelParser(model, processor, batch_size=8), pdf)
    assert (failed.error, [first, *rest]) == ("This page is cursed.", [alone[0], *alone[2:]])


def test_batches_shrink_to_fit_the_memory_and_stay_so(model, processor, pdf, monkeypatch):
    alone = pages_of(ModelParser(model, processor), pdf)

    def fail(inputs):
        if len(inputs["input_ids"]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    sizes = watch_batches(model, monkeypatch, fail)
    parser = ModelParser(model, processor, batch_size=8)
    with pytest.warns(UserWarning, match="no memory for 4 pages at once, so batches now have 2"):
        assert pages_of(parser, pdf) == alone
    assert pages_of(parser, pdf) == alone
    assert sizes == [4, 2, 2, 2, 1, 1]


def test_the_second_pass_goes_in_batches_too(model, processor, pdf, monkeypatch):
    dictate(model, processor, monkeypatch, TABLE)
    sizes = watch_batches(model, monkeypatch)
    document = ModelParser(model, processor, batch_size=8, second_pass=True).parse(pdf, dpi=72, pages=[1, 2])
    assert ([page.blocks[0].table.to_csv() for page in document.pages], sizes) == (["a\r\n"] * 2, [2, 2])


def test_the_next_batch_is_prepared_while_one_is_read_and_no_more():
    prepared = [threading.Event() for _ in range(7)]
    batches = prepared_ahead(lambda task: prepared[task].set() or task, deque(range(7)), lambda: 2)
    assert next(batches) == [0, 1]
    assert prepared[3].wait(30)
    assert not prepared[4].is_set()
    assert list(batches) == [[2, 3], [4, 5], [6]]


@pytest.mark.parametrize(
    ("options", "uses_text"), [({}, True), ({"use_pdf_text": False}, False), ({"use_mtp": False}, False)], ids=str
)
def test_a_pdfs_text_saves_steps(model, processor, tmp_path, monkeypatch, options, uses_text):
    lines = "(Most docu-) Tj T* (ments carry their own text, and) Tj T* (the model copies it.) Tj"
    pdf = write_pdf(tmp_path / "text.pdf", [(200, 60, f"BT /F 9 Tf 12 TL 5 45 Td {lines} ET", "")])
    output = f"<x_0.0><y_0.0>{SENTENCE}<x_0.5><y_0.5><class_Text>"
    dictate(model, processor, monkeypatch, output)
    steps = count_calls(model.decoder)
    parser = ModelParser(model, processor, **options)
    assert pages_of(parser, pdf)[0].output == output
    assert len(steps) <= 20 if uses_text else len(steps) == len(SENTENCE) + 6
    assert ((parser.tokens_per_step or 1) > 3) == uses_text


def test_progress_goes_through_the_layers_and_then_the_tokens(model, processor, pdf):
    seen = []
    parser = ModelParser(model, processor, batch_size=2, on_progress=seen.append, max_new_tokens=3)
    list(parser.iter_pages(pdf, dpi=72, pages=[1, 2]))
    assert list(map(str, seen)) == [
        *(f"encoding, {share}%" for share in (0, 25, 50, 75, 100)),
        *(f"writing, token {count}" for count in (1, 2, 3)),
    ]
    assert not any(module._forward_hooks for module in model.modules())


def test_the_command_shows_progress_within_a_batch(pdf, tmp_path, capsys):
    folder = parse_checkpoints.write_published(tmp_path / "model", parse_checkpoints.make_config())
    flags = [f"--model={folder}", f"--output={tmp_path}", "--max-new-tokens=2", "--dpi=72", "--batch-size=8"]
    assert main(["parse", str(pdf), *flags]) == 0
    shown = capsys.readouterr().err
    assert (shown.count("encoding, 0%"), shown.count("writing, token 1")) == (1, 1)


@pytest.mark.parametrize("option", ["use_mtp", "use_pdf_text"])
def test_speculative_decoding_and_batches_exclude_each_other(model, processor, option):
    with pytest.raises(ValueError, match="one page at a time, and not 2"):
        ModelParser(model, processor, batch_size=2, **{option: True})
