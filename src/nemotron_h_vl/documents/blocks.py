"""Split what the model wrote into blocks: <x_L><y_T>BODY<x_R><y_B><class_NAME>, and whatever lies between them."""

import re
from dataclasses import dataclass
from typing import Literal

from nemotron_h_vl.documents.table_syntax import read_tables, unknown_commands
from nemotron_h_vl.documents.tables import Table

Box = tuple[int, int, int, int]
Problem = Literal["unparsed", "cut_off", "unknown_command"]

KINDS = (
    "Text",
    "Title",
    "Section-header",
    "List-item",
    "TOC",
    "Bibliography",
    "Footnote",
    "Page-header",
    "Page-footer",
    "Picture",
    "Formula",
    "Code",
    "Table",
    "Caption",
    "Chart",
)

COORDINATE = r"[0-9]+(?:\.[0-9]+)?"  # a share of the page's width or height
FIRST_CORNER = rf"<x_(?P<x0>{COORDINATE})><y_(?P<y0>{COORDINATE})>"
SECOND_CORNER = rf"<x_(?P<x1>{COORDINATE})><y_(?P<y1>{COORDINATE})>"
BODY = r"(?P<body>(?:(?!<[xy]_[0-9.]+>|<class_[A-Za-z-]+>).)*)"
CLASS = r"<class_(?P<kind>[A-Za-z-]+)>"
BLOCK = re.compile(FIRST_CORNER + BODY + SECOND_CORNER + CLASS, re.DOTALL)
STUB = re.compile(rf"^{SECOND_CORNER}{CLASS}\s*\Z", re.MULTILINE)  # the end of a block, with nothing before it
PROMPT_AND_END = re.compile(r"\A(?:</?s>|<pad>|<(?:predict|output)_\w+>)+|</s>(?:<pad>)*\Z")

TO_BE_CONTINUED = "<tbc>"
OPEN_END = re.compile(rf"{TO_BE_CONTINUED}[*_\s]*\Z")  # emphasis may close after it
MARKERS = re.compile(rf"{TO_BE_CONTINUED}|\\<\|unk\|\\>|\\unknown(?![A-Za-z])")  # the others: an unreadable character
BULLET_SIGN = r"[•◦▪▫●○‣∙](?![ \t]*[•◦▪▫●○‣∙])"  # several in a row hide digits, or are a rating
# A box may be a checkbox, so it stays in its item's text.
BULLET = re.compile(rf"^([ \t]*)(?:{BULLET_SIGN}[ \t]*|[*·\u2013-][ \t]+|(?=[■□]))", re.MULTILINE)
INDENT = re.compile(r"\n*( {2,}|\t+)")
SOFT_HYPHEN = re.compile(r"(?<=[^\W\d_])\xad(?=[^\W\d_])")
CODE_OR_MATH = re.compile(r"[`$]|\\[(\[]")
LITERAL_KINDS = ("Code", "Formula")


@dataclass(frozen=True, kw_only=True)
class Block:
    """`box` is (left, top, right, bottom) in the page's pixels. Output that is no block has no `kind` and no `box`."""

    kind: str | None
    box: Box | None
    text: str
    table: Table | None = None
    problem: Problem | None = None
    more_tables: tuple[Table, ...] = ()
    is_continued: bool = False

    @property
    def tables(self) -> tuple[Table, ...]:
        """`table` and any that follow it, as a chart has one for each panel."""
        return (self.table, *self.more_tables) if self.table else ()


def read_blocks(output: str, width: int, height: int, cut_off: bool) -> tuple[Block, ...]:
    output = PROMPT_AND_END.sub("", output)
    matches = list(BLOCK.finditer(output))
    may_quote_tokens = any(match["kind"] in LITERAL_KINDS for match in matches)
    blocks = []
    seen = set()
    position = 0
    for match in matches:
        between = output[position : match.start()]
        if not may_quote_tokens:
            between = STUB.sub("", between)
        blocks += _leftover(between, "unparsed")
        if match[0] not in seen:  # the same words in the same place are a loop
            seen.add(match[0])
            blocks.append(_read_block(match, width, height))
        position = match.end()
    blocks += _leftover(output[position:], "cut_off" if cut_off else "unparsed")
    return tuple(blocks)


def _leftover(text: str, problem: Problem) -> list[Block]:
    text = text.strip()
    if not text:
        return []
    return [Block(kind=None, box=None, text=text, problem=problem)]


def _read_block(match: re.Match[str], width: int, height: int) -> Block:
    kind = match["kind"]
    box = _read_box(match, width, height)
    text = _clean(kind, match["body"])
    try:
        tables = () if kind in LITERAL_KINDS else read_tables(text)
    except ValueError:
        return Block(kind=kind, box=box, text=text, problem="unparsed")
    if tables:
        problem: Problem | None = "unknown_command" if unknown_commands(tables) else None
        return Block(kind=kind, box=box, text=text, table=tables[0], more_tables=tables[1:], problem=problem)
    if kind == "Table" and text:
        return Block(kind=kind, box=box, text=text, problem="unparsed")
    return Block(kind=kind, box=box, text=text, is_continued=bool(OPEN_END.search(match["body"])))


def _read_box(match: re.Match[str], width: int, height: int) -> Box:
    """The corners may come in either order, and may lie past the page's edge."""
    xs = [_to_pixels(match[name], width) for name in ("x0", "x1")]
    ys = [_to_pixels(match[name], height) for name in ("y0", "y1")]
    return min(xs), min(ys), max(xs), max(ys)


def _to_pixels(coordinate: str, size: int) -> int:
    return round(min(float(coordinate), 1) * size)


def _clean(kind: str, body: str) -> str:
    if kind == "Code":
        return body.removesuffix(TO_BE_CONTINUED).strip("\n")  # the first line's indentation counts
    indent = INDENT.match(body)
    body = MARKERS.sub("", body).strip()
    if kind == "List-item":
        if indent and body:  # the item is within another
            body = indent[1] + body
        body = BULLET.sub(r"\1- ", body)
    if kind in LITERAL_KINDS or CODE_OR_MATH.search(body):
        return body
    return SOFT_HYPHEN.sub("", body)
