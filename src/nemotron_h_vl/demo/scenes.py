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
    "all": (
        "What is in the picture?",
        "What is in this image?",
        "What is in the video?",
        "Describe the image.",
        "What do you see?",
    ),
}
# Finding a shape by its colour takes longest to learn.
TOPICS = ("shape", "shape", "shape", "colour", "colour", "all")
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


def pan(image: Image.Image, rng: Random) -> list[Image.Image]:
    """The frames of a video in which the scene drifts."""
    count, x, y = rng.randint(2, 8), rng.uniform(-12, 12), rng.uniform(-12, 12)
    shifts = ((round(x * frame / count), round(y * frame / count)) for frame in range(count))
    return [image.rotate(0, translate=shift, fillcolor=image.getpixel((0, 0))) for shift in shifts]


def make_examples(rng: Random, count: int, topics: tuple[str, ...] = TOPICS) -> list[Example]:
    """Questions on one scene."""
    shown = rng.choice((1, 2, 2, 2))
    figures = list(map(Figure, rng.sample(list(COLOURS), shown), rng.sample(SHAPES, shown)))
    image, contents = draw_scene(figures, rng), " and ".join(f"a {colour} {shape}" for colour, shape in figures)
    examples = []
    for topic in rng.choices(topics, k=count):
        asked = rng.choice(figures)
        wordings = QUESTIONS[topic] + (QUESTIONS_ON_ONE_SHAPE[topic] if shown == 1 else ())
        answer = {"colour": asked.colour, "shape": asked.shape, "all": contents}[topic]
        question = rng.choice(wordings).format(**asked._asdict())
        examples.append(Example(image, question, f"I see {contents}.", f"{answer.capitalize()}."))
    return examples
