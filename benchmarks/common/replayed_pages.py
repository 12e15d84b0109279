"""Pages for timing speculative decoding: what Parse would write for each, and the text of its PDF.

The words are those of this project's docs. They are typeset in two columns, with hyphens and ligatures, and PDFium
reads the text back. The PDFs store their lines in three orders in turn, of which only the first is the model's.
"""

import random
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import pypdfium2
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks import ROOT

ORDERS = ("column by column", "the right column first", "across both columns")
LINE_LENGTH = 56
COLUMN_LINES = 50
CLASSES = ("Text", "Section-header", "List-item", "Table", "Code")
X_TOKENS = [f"<x_{round(index / 1024, 4)}>" for index in range(1024)]
Y_TOKENS = [f"<y_{round(index / 1280, 4)}>" for index in range(1280)]
FONT = (
    "<</Type/Font/Subtype/Type1/BaseFont/Times-Roman/Encoding<</BaseEncoding/WinAnsiEncoding/Differences[1/fi/fl]>>>>"
)


class Passage(NamedTuple):
    kind: str
    written: str  # by the model
    lines: list[str]  # on the page


class ReplayedPage(NamedTuple):
    output: str
    text: str
    order: str


def replayed_pages() -> list[ReplayedPage]:
    rng = random.Random(0)
    pages = []
    passages: list[Passage] = []
    for passage in _passages():
        passages.append(passage)
        lines = [line for each in passages for line in each.lines]
        if len(lines) >= 2 * COLUMN_LINES:
            order = ORDERS[len(pages) % len(ORDERS)]
            output = "\n\n".join(_as_block(each, rng) for each in passages)
            pages.append(ReplayedPage(output, _text_of_pdf(lines, order), order))
            passages = []
    return pages


def train_tokenizer(pages: list[ReplayedPage]) -> PreTrainedTokenizerFast:
    """Like Parse's, it is a byte-level BPE that splits numbers into digits, and has tokens for boxes and classes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", *X_TOKENS, *Y_TOKENS, *(f"<class_{name}>" for name in CLASSES)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((re.sub(r"<(?:x|y|class)_.*?>", " ", page.output) for page in pages), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _passages() -> Iterator[Passage]:
    markdown = MarkdownIt().enable("table")
    for path in sorted((ROOT / "docs").rglob("*.md")):
        for node in SyntaxTreeNode(markdown.parse(path.read_text())).children:
            yield from _passages_in(node)


def _passages_in(node: SyntaxTreeNode) -> Iterator[Passage]:
    if node.type == "heading":
        yield Passage("Section-header", f"## **{_words(node)}**", _typeset(_words(node)))
    elif node.type == "paragraph":
        yield Passage("Text", _words(node), _typeset(_words(node)))
    elif node.type in ("bullet_list", "ordered_list"):
        for item in node.children:
            yield Passage("List-item", f"- {_words(item)}", _typeset(f"• {_words(item)}"))
    elif node.type == "fence":
        yield Passage("Code", node.content.strip(), node.content.splitlines())
    elif node.type == "table":
        rows = [[_words(cell) for cell in row.children] for part in node.children for row in part.children]
        body = "".join(" & ".join(row) + "\\\\\n" for row in rows)
        latex = f"\\begin{{tabular}}{{{'c' * len(rows[0])}}}\n{body}\\end{{tabular}}"
        yield Passage("Table", latex, [line for row in rows for line in _typeset(" ".join(row))])


def _words(node: SyntaxTreeNode) -> str:
    parts = [" " if each.type == "softbreak" else each.content for each in node.walk() if _is_text(each)]
    return "".join(parts)


def _is_text(node: SyntaxTreeNode) -> bool:
    return node.type in ("text", "code_inline", "softbreak")


def _typeset(text: str) -> list[str]:
    """A word is hyphenated wherever three letters can stand on each line."""
    lines = [""]
    for word in text.split():
        room = LINE_LENGTH - len(lines[-1]) - 1
        if len(word) <= room:
            lines[-1] += f" {word}"
        elif word.isalpha() and 3 < room <= len(word) - 2:
            lines[-1] += f" {word[: room - 1]}-"
            lines.append(word[room - 1 :])
        else:
            lines.append(word)
    return [line.strip() for line in lines]


def _as_block(passage: Passage, rng: random.Random) -> str:
    first, second = (rng.choice(X_TOKENS) + rng.choice(Y_TOKENS) for _ in range(2))
    return f"{first}{passage.written}{second}<class_{passage.kind}>"


def _text_of_pdf(lines: list[str], order: str) -> str:
    half = (len(lines) + 1) // 2
    left = [_drawn(line, 40, 800 - 10 * row) for row, line in enumerate(lines[:half])]
    right = [_drawn(line, 310, 800 - 10 * row) for row, line in enumerate(lines[half:])]
    across = [line for pair in zip_longest(left, right, fillvalue="") for line in pair]
    content = "\n".join(dict(zip(ORDERS, (left + right, right + left, across), strict=True))[order])
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Count 1/Kids[3 0 R]>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F{FONT}>>>>/Contents 4 0 R>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    with pypdfium2.PdfDocument(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()) as pdf:
        return str(pdf[0].get_textpage().get_text_range())


def _drawn(line: str, x: int, y: int) -> str:
    codes = line.replace("fi", "\x01").replace("fl", "\x02").encode("cp1252", "replace")
    return f"BT /F 9 Tf {x} {y} Td <{codes.hex()}> Tj ET"
