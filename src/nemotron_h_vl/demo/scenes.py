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


def vary(colour: tuple[int, int, int], rng: Random) -> tuple[int, ...]:
    channels = [value + rng.randint(-35, 35) for value in colour]
    return tuple(min(255, max(0, value)) for value in channels)


def draw_figure(canvas: ImageDraw.ImageDraw, figure: Figure, x: float, y: float, radius: float, rng: Random) -> None:
    fill = vary(COLOURS[figure.colour], rng)
    left = x - radius
    top = y - radius
    right = x + radius
    bottom = y + radius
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
    background = tuple(min(255, rng.randint(220, 270)) for _ in range(3))
    image = Image.new("RGB", (width, height), background)
    canvas = ImageDraw.Draw(image)
    cell_width = width / len(figures)
    for index, figure in enumerate(figures):
        radius = min(cell_width, height) * rng.uniform(0.15 + 0.08 * len(figures), 0.47)
        x = index * cell_width + rng.uniform(radius, cell_width - radius)
        y = rng.uniform(radius, height - radius)
        draw_figure(canvas, figure, x, y, radius, rng)
    return image


def pan(image: Image.Image, rng: Random) -> list[Image.Image]:
    """The frames of a video in which the scene drifts."""
    count = rng.randint(2, 8)
    drift_x = rng.uniform(-12, 12)
    drift_y = rng.uniform(-12, 12)
    background = image.getpixel((0, 0))
    frames = []
    for index in range(count):
        shift = (round(drift_x * index / count), round(drift_y * index / count))
        frames.append(image.rotate(0, translate=shift, fillcolor=background))
    return frames


def choose_figures(rng: Random) -> list[Figure]:
    """No two share a colour or a shape, so that every question has one answer."""
    count = rng.choice((1, 2, 2, 2))
    colours = rng.sample(list(COLOURS), count)
    shapes = rng.sample(SHAPES, count)
    return [Figure(colour, shape) for colour, shape in zip(colours, shapes, strict=True)]


def make_examples(rng: Random, count: int, topics: tuple[str, ...] = TOPICS) -> list[Example]:
    """Questions on one scene."""
    figures = choose_figures(rng)
    image = draw_scene(figures, rng)
    contents = " and ".join(f"a {colour} {shape}" for colour, shape in figures)
    examples = []
    for topic in rng.choices(topics, k=count):
        asked = rng.choice(figures)
        wordings: tuple[str, ...] = QUESTIONS[topic]
        if len(figures) == 1:
            wordings += QUESTIONS_ON_ONE_SHAPE[topic]
        question = rng.choice(wordings).format(colour=asked.colour, shape=asked.shape)
        answers = {"colour": asked.colour, "shape": asked.shape, "all": contents}
        examples.append(Example(image, question, f"I see {contents}.", f"{answers[topic].capitalize()}."))
    return examples
