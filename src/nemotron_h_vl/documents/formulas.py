"""Tell a Formula block that is LaTeX from one that is text, such as `E = mc<sup>2</sup>` or `=64.5%`."""

import re

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.blocks import Block

DISPLAY_MATH = re.compile(r"\$\$((?:(?!\$\$).)+)\$\$|\\\[((?:(?!\\\]).)+)\\\]", re.DOTALL)
WORDS_IN_MATH = re.compile(r"\\(?:text[a-z]*|mbox)\{(?:[^{}]|\{[^{}]*\})*\}")  # which may hold math again
SIGN_OF_LATEX = re.compile(r"\\[A-Za-z]|\^|_\{|\b[^\W_]_[^\W_]\b")
SCRIPT = re.compile(r"<(su[pb])>(.*?)</\1>")
SCRIPT_SIGNS = {"sup": "^", "sub": "_"}
BARE_PERCENT = re.compile(r"(?<!\\)%")  # LaTeX would take it for the start of a comment
WORDS_OR_DOLLAR = re.compile(rf"(?P<words>{WORDS_IN_MATH.pattern})|(?<!\\)\$")


def latex_of(block: Block) -> str | None:
    """For a block that is one formula. One that mixes words and math, or has no LaTeX in it, is prose."""
    if block.kind != "Formula":
        return None
    display = DISPLAY_MATH.fullmatch(block.text)
    if display:
        return _repair((display[1] or display[2]).strip())
    outside_words = WORDS_IN_MATH.sub("", block.text)
    if inline.MATH.search(outside_words) or DISPLAY_MATH.search(outside_words):
        return None
    if not SIGN_OF_LATEX.search(block.text):
        return None
    # The dollars that are left belong to prices, and would end the math.
    return _repair(WORDS_OR_DOLLAR.sub(lambda found: found["words"] or r"\$", block.text))


def _repair(latex: str) -> str:
    latex = SCRIPT.sub(lambda script: f"{SCRIPT_SIGNS[script[1]]}{{{script[2]}}}", latex)
    return BARE_PERCENT.sub(r"\\%", latex)
