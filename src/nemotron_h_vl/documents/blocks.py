"""Split what the model wrote into blocks: <x_L><y_T>BODY<x_R><y_B><class_NAME>, and whatever lies between them."""

import re
from dataclasses import dataclass
from typing import Literal

from nemotron_h_vl.documents.table_syntax import TABLE, read_table
from nemotron_h_vl.documents.tables import Table

POINT, CLASS = r"<x_([0-9]+(?:\.[0-9]+)?)><y_([0-9]+(?:\.[0-9]+)?)>", r"<class_([A-Za-z-]+)>"
BLOCK = re.compile(rf"{POINT}((?:(?!<[xy]_[0-9.]+>|<class_[A-Za-z-]+>).)*){POINT}{CLASS}", re.DOTALL)
STUB = re.compile(rf"^{POINT}{CLASS}\s*\Z", re.MULTILINE)
PROMPT_AND_END = re.compile(r"\A(?:</?s>|<pad>|<(?:predict|output)_\w+>)+|</s>(?:<pad>)*\Z")

MARKERS = re.compile(r"<tbc>|\\<\|unk\|\\>|\\unknown(?![A-Za-z])")  # "to be continued", and an unreadable character
# A box may be a checkbox, so it stays in its item's text.
BULLET = re.compile(r"^([ \t]*)(?:[•◦▪▫●○‣∙][ \t]*|[*·\u2013-][ \t]+|(?=[■□]))", re.MULTILINE)
SOFT_HYPHEN = re.compile(r"(?<=[^\W\d_])\xad(?=[^\W\d_])")
CODE_OR_MATH = re.compile(r"[`$]|\\[(\[]")
LITERAL_KINDS = ("Code", "Formula")


@dataclass(frozen=True, kw_only=True)
class Block:
    """`box` is (left, top, right, bottom) in the page's pixels. Output that is no block has no `kind` and no `box`."""

    kind: str | None
    box: tuple[int, int, int, int] | None
    text: str
    table: Table | None = None
    problem: Literal["unparsed", "cut_off"] | None = None


def read_blocks(output: str, width: int, height: int, cut_off: bool) -> tuple[Block, ...]:
    output = PROMPT_AND_END.sub("", output)
    matches = list(BLOCK.finditer(output))
    may_quote_tokens = any(match[6] in LITERAL_KINDS for match in matches)
    blocks, seen, end = [], set(), 0
    for match in matches:
        between, end = output[end : match.start()], match.end()
        blocks += _leftover(between if may_quote_tokens else STUB.sub("", between), "unparsed")
        if match[0] not in seen:  # the same words in the same place are a loop
            seen.add(match[0])
            x0, y0, body, x1, y1, kind = match.groups()
            (left, right), (top, bottom) = _pixels(x0, x1, width), _pixels(y0, y1, height)
            blocks.append(_block(kind, (left, top, right, bottom), _clean(kind, body)))
    return (*blocks, *_leftover(output[end:], "cut_off" if cut_off else "unparsed"))


def _leftover(text: str, problem: Literal["unparsed", "cut_off"]) -> list[Block]:
    return [Block(kind=None, box=None, text=text.strip(), problem=problem)] if text.strip() else []


def _pixels(first: str, second: str, size: int) -> list[int]:
    return sorted(round(min(float(share), 1) * size) for share in (first, second))


def _clean(kind: str, body: str) -> str:
    if kind == "Code":
        return body.removesuffix("<tbc>").strip("\n")  # the first line's indentation counts
    body = MARKERS.sub("", body).strip()
    if kind == "List-item":
        body = BULLET.sub(r"\1- ", body)
    return body if kind in LITERAL_KINDS or CODE_OR_MATH.search(body) else SOFT_HYPHEN.sub("", body)


def _block(kind: str, box: tuple[int, int, int, int], text: str) -> Block:
    found = None if kind in LITERAL_KINDS else TABLE.search(text)
    if not found:
        return Block(kind=kind, box=box, text=text, problem="unparsed" if kind == "Table" and text else None)
    try:
        return Block(kind=kind, box=box, text=text, table=read_table(found[0]))
    except ValueError:
        return Block(kind=kind, box=box, text=text, problem="unparsed")
