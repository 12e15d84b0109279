"""A tiny Parse learns to read drawn pages, and `parse` then reads a PDF of pages that it has not seen."""

import itertools
import json
import random

import pypdfium2
import pytest
import torch
from support import parse_checkpoints
from support.drawn_pages import write_pdf

from nemotron_h_vl import RadioMBartPrefixForCausalLM
from nemotron_h_vl.cli.main import main

WIDTH, HEIGHT, STEPS = 128, 48, 400
TITLES, WORDS = ("Oak", "Elm", "Fir"), ("up", "12", "so")


def lay_out(title, word, left, top):
    """Each block's class, text and box, in points from the top left corner."""
    return [("Title", title, [0, 0, 32, 16]), ("Text", word, [left, top, left + 24, top + 16])]


def draw(path, layouts):
    def commands(blocks):
        return " ".join(f"BT /F 16 Tf {box[0] + 1} {HEIGHT - box[3] + 4} Td ({text}) Tj ET" for _, text, box in blocks)

    return write_pdf(path, [(WIDTH, HEIGHT, commands(blocks), "") for blocks in layouts])


def transcribe(blocks):
    def corner(x, y):
        return (
            f"<x_{round(round(x / WIDTH * 1024) / 1024, 4)}><y_{round(min(round(y / HEIGHT * 1280), 1279) / 1280, 4)}>"
        )

    return "\n\n".join(f"{corner(*box[:2])}{text}{corner(*box[2:])}<class_{kind}>" for kind, text, box in blocks)


def train(pdf, layouts, folder):
    torch.manual_seed(0)
    tower = parse_checkpoints.TINY_TOWER | {"num_hidden_layers": 1}
    config = parse_checkpoints.make_config(tower, d_model=64, decoder_ffn_dim=128, dropout=0.0, init_std=0.1)
    model, processor = RadioMBartPrefixForCausalLM(config).train(), parse_checkpoints.make_processor(config)
    processor.image_processor.image_mean = [1, 1, 1]  # an untrained tower learns far sooner if blank paper is zero
    pages = [page.render().to_pil() for page in pypdfium2.PdfDocument(pdf)]
    texts = [processor.default_prompt + transcribe(blocks) + "</s>" for blocks in layouts]
    optimizer, rng = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95)), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, STEPS)
    for _ in range(STEPS):
        images, text = zip(*rng.sample(list(zip(pages, texts, strict=True)), 6), strict=True)
        batch = processor(images, text, return_tensors="pt")
        model(**batch, labels=batch.input_ids, mtp_loss_weight=0.3).loss.backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


@pytest.mark.slow
def test_the_text_and_boxes_that_were_drawn_come_back(tmp_path, capsys):
    layouts = [lay_out(*choice) for choice in itertools.product(TITLES, WORDS, (16, 80), (16, 32))]
    unseen = [layouts[index] for index in (1, 14, 23, 28)]
    seen = [layout for layout in layouts if layout not in unseen]
    train(draw(tmp_path / "lessons.pdf", seen), seen, tmp_path / "model")

    flags = [f"--model={tmp_path / 'model'}", f"--output={tmp_path}", "--dpi=72", "--format=json", "--format=markdown"]
    assert main(["parse", str(draw(tmp_path / "exam.pdf", unseen)), *flags, "--mtp", "--max-new-tokens=40"]) == 0
    pages = json.loads((tmp_path / "exam.json").read_text())["pages"]
    assert [[(block["kind"], block["text"], block["box"]) for block in page["blocks"]] for page in pages] == unseen
    assert not any(page["cut_off"] for page in pages)
    assert (tmp_path / "exam.md").read_text().startswith("# Oak\n\nup\n")
    assert "draft" in capsys.readouterr().err
