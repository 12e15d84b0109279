"""Drawn scenes of one or two coloured shapes, with questions and their answers."""

from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

COLOURS = {
    "red": (225, 35, 35),
    "green": (35, 165, 55),
    "blue": (35, 70, 225),
    "yellow": (240, 215, 30),
    "purple": (145, 40, 175),
    "black": (25, 25, 25),
}
SHAPES = ("circle", "square", "triangle", "cross")
QUESTIONS = {
    "colour": ("What colour is the {shape}?", "What color is the {shape}?", "Which colour is the {shape}?"),
    "shape": ("What shape is {colour}?", "Which shape is {colour}?", "What is the {colour} shape?"),
    "all": ("What is in the picture?", "What is in this image?", "Describe the image.", "What do you see?"),
}
QUESTIONS_ON_ONE_SHAPE = {
    "colour": ("What colour is the shape?", "What color is the shape?", "What colour is it?"),
    "shape": ("What shape is it?", "What shape is this?", "What is the shape?"),
    "all": ("What is this?",),
}


class Figure(NamedTuple):
    colour: str
    shape: str


class Example(NamedTuple):
    image: Image.Image
    question: str
    reasoning: str
    answer: str


def draw_figure(canvas: ImageDraw.ImageDraw, figure: Figure, x: float, y: float, radius: float, rng: Random) -> None:
    fill = tuple(min(255, max(0, value + rng.randint(-35, 35))) for value in COLOURS[figure.colour])
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if figure.shape == "circle":
        canvas.ellipse((left, top, right, bottom), fill)
    elif figure.shape == "square":
        canvas.rectangle((left, top, right, bottom), fill)
    elif figure.shape == "triangle":
        canvas.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        arm = radius * rng.uniform(0.2, 0.35)
        canvas.rectangle((left, y - arm, right, y + arm), fill)
        canvas.rectangle((x - arm, top, x + arm, bottom), fill)


def draw_scene(figures: list[Figure], rng: Random) -> Image.Image:
    """The figures from left to right, on a pale background."""
    height = rng.randint(96, 144)
    width = round(height * rng.uniform(1, 1.2 + 0.4 * len(figures)))
    image = Image.new("RGB", (width, height), tuple(min(255, rng.randint(220, 270)) for _ in range(3)))
    cell = width / len(figures)
    for index, figure in enumerate(figures):
        radius = min(cell, height) * rng.uniform(0.15 + 0.08 * len(figures), 0.47)
        x, y = index * cell + rng.uniform(radius, cell - radius), rng.uniform(radius, height - radius)
        draw_figure(ImageDraw.Draw(image), figure, x, y, radius, rng)
    return image


def make_example(rng: Random, topics: tuple[str, ...] = ("colour", "colour", "shape", "shape", "all")) -> Example:
    count, topic = rng.choice((1, 2, 2, 2)), rng.choice(topics)
    figures = list(map(Figure, rng.sample(list(COLOURS), count), rng.sample(SHAPES, count)))
    asked = rng.choice(figures)
    wordings = QUESTIONS[topic] + (QUESTIONS_ON_ONE_SHAPE[topic] if count == 1 else ())
    contents = " and ".join(f"a {colour} {shape}" for colour, shape in figures)
    answer = {"colour": asked.colour, "shape": asked.shape, "all": contents}[topic]
    question = rng.choice(wordings).format(**asked._asdict())
    return Example(draw_scene(figures, rng), question, f"I see {contents}.", f"{answer.capitalize()}.")
