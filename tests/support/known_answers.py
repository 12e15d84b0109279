"""Drawn inputs whose right answers are known, and toy models that learn those which the demo model cannot give."""

import re
from random import Random
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from support import parse_checkpoints, says

from nemotron_h_vl import ChatCollator, RadioMBartPrefixForCausalLM
from nemotron_h_vl.demo.scenes import COLOURS, Figure, draw_scene

SHAPES = ("circle", "square", "triangle")
WORDS = ("harbour", "lantern", "4827", "9051")
PAGE_SIZE = (1275, 1650)
# Each line's class, text, top left corner and font size.
LINES = (("Title", "Harvest Report", (150, 200), 72), ("Text", "We got 412 plums.", (150, 500), 36))


class Question(NamedTuple):
    image: Image.Image
    text: str
    answer: str
    choices: tuple[str, ...]

    def is_answered_by(self, reply):
        """The first choice that a reply names is its answer, so it may be a word or a sentence."""
        named = re.search(rf"\b({'|'.join(self.choices)})\b", reply.lower())
        return named is not None and named[0] == self.answer


def scene_questions():
    """Every colour is the answer once and every shape twice, so no fixed reply gets far."""
    rng = Random(0)
    colours = tuple(COLOURS)
    questions = []
    for index, colour in enumerate(colours):
        asked = Figure(colour, SHAPES[index % 3])
        other = Figure(colours[index - 2], SHAPES[(index + 1) % 3])
        image = draw_scene(rng.sample([asked, other], 2), rng)
        questions.append(Question(image, f"What colour is the {asked.shape}?", colour, colours))
        questions.append(Question(image, f"What shape is {colour}?", asked.shape, SHAPES))
    return questions


def reading_questions():
    questions = []
    for word in WORDS:
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).text((256, 256), word, "black", ImageFont.load_default(120), anchor="mm")
        questions.append(Question(image, "What is written here?", word, WORDS))
    return questions


def draw_page():
    """The page, and the box of each of its `LINES`."""
    page = Image.new("RGB", PAGE_SIZE, "white")
    canvas = ImageDraw.Draw(page)
    boxes = []
    for _, text, corner, size in LINES:
        font = ImageFont.load_default(size)
        canvas.text(corner, text, "black", font)
        boxes.append(canvas.textbbox(corner, text, font))
    return page, boxes


def memorise(model, batch, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
    model.train()
    for _ in range(steps):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def teach_reading(model, processor):
    rows = []
    for question in reading_questions():
        rows.append(
            {"image": question.image, "messages": [says("user", question.text), says("assistant", question.answer)]}
        )
    return memorise(model, ChatCollator(processor)(rows), steps=60)


def toy_parse():
    """A model that knows the page by heart, and its processor."""

    def corner(x, y):
        """Parse's coordinates are tokens, in 1,024 steps across and 1,280 down."""
        across = round(x / PAGE_SIZE[0] * 1024) / 1024
        down = round(y / PAGE_SIZE[1] * 1280) / 1280
        return f"<x_{round(across, 4)}><y_{round(down, 4)}>"

    page, boxes = draw_page()
    blocks = []
    for (kind, text, _, _), box in zip(LINES, boxes, strict=True):
        blocks.append(f"{corner(*box[:2])}{text}{corner(*box[2:])}<class_{kind}>")
    torch.manual_seed(0)
    config = parse_checkpoints.make_config(parse_checkpoints.TINY_TOWER, d_model=64, dropout=0.0, init_std=0.1)
    processor = parse_checkpoints.make_processor(config)
    batch = processor(page, processor.default_prompt + "\n\n".join(blocks) + "</s>", return_tensors="pt")
    model = memorise(RadioMBartPrefixForCausalLM(config), {**batch, "labels": batch.input_ids}, steps=120)
    return model, processor
