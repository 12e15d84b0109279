"""Whether there is anything on a page."""

import numpy as np
from PIL import Image

DARKEST_PAPER = 224  # levels of 255
PAPER_GRAIN = 4
LIGHTEST_INK = 192
LEAST_INK = 2e-5  # of the page: about one letter on A4


def is_blank(image: Image.Image) -> bool:
    """One light colour all over. Anything else may be faint writing, and is for the model to judge."""
    ranges = np.array(image.getextrema())  # (channels, 2)
    darkest, lightest = ranges.T
    return bool(darkest.min() >= DARKEST_PAPER and (lightest - darkest).max() <= PAPER_GRAIN)


def has_ink(image: Image.Image) -> bool:
    """More than the grain and specks of an empty sheet in a scanner."""
    darkest_channel = np.asarray(image).min(axis=2)
    return bool((darkest_channel <= LIGHTEST_INK).mean() >= LEAST_INK)
