"""Blocks as Markdown and as HTML. A block's class decides its form, so "> 5 mg" in a paragraph is no quotation."""

import re
from collections.abc import Callable, Iterable
from html import escape
from itertools import groupby

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.blocks import Block
from nemotron_h_vl.documents.table_syntax import TABLE
from nemotron_h_vl.documents.tables import Table

HEADING_LEVELS = {"Title": 1, "Section-header": 2}
NOTES = {"unparsed": "This output could not be parsed:", "cut_off": "This output is unfinished:"}
FENCED = re.compile(r"```([\w+#-]*)\n((?:(?!```).)*?)\n?```", re.DOTALL)
DISPLAY_MATH = re.compile(r"\$\$((?:(?!\$\$).)+)\$\$|\\\[((?:(?!\\\]).)+)\\\]", re.DOTALL)
WORDS_IN_MATH = re.compile(r"\\(?:text[a-z]*|mbox)\{(?:[^{}]|\{[^{}]*\})*\}")  # which may hold math again
LIST_MARK = re.compile(r"^[ \t]*(- |[0-9]{1,9}[.)] )", re.MULTILINE)
STYLE = """body { font-family: sans-serif; line-height: 1.4; max-width: 60em; margin: 2em auto; padding: 0 1em }
section + section { border-top: 1px solid #bbb; margin-top: 2em }
table { border-collapse: collapse; margin: 1em 0 }
td, th { border: 1px solid #bbb; padding: 0.2em 0.6em }
pre { white-space: pre-wrap }
.labelled { list-style: none }
.note { color: #b00020; font-weight: bold }"""


def to_markdown(blocks: Iterable[Block], note: str | None) -> str:
    parts = [part for block in blocks for part in _markdown_parts(block) if part]
    return "\n\n".join([*parts, _markdown_note(note)] if note else parts)


def to_html(blocks: Iterable[Block], note: str | None) -> str:
    lines = []
    for is_list, group in groupby(blocks, _is_list):
        if is_list:
            lines += ["<ul>", *(item for block in group for item in _html_items(block)), "</ul>"]
        else:
            lines += [f"<div{_attributes(block)}>{''.join(_html_parts(block))}</div>" for block in group]
    return "\n".join([*lines, _html_note(note)] if note else lines)


def html_file(title: str, body: str) -> str:
    head = f'<meta charset="utf-8">\n<title>{escape(title)}</title>\n<style>\n{STYLE}\n</style>'
    return f"<!DOCTYPE html>\n<html>\n<head>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n"


def _markdown_parts(block: Block) -> list[str]:
    if block.problem:
        return [_markdown_note(NOTES[block.problem]), _fence("", block.text)]
    if not block.text:
        return []
    if block.kind == "Code":
        return [_fence(*_code(block))]
    if latex := _formula(block):
        return [inline.safe_math(f"$${latex}$$")]
    if heading := _heading(block):
        # A last # would be taken as the heading's closing mark.
        return ["#" * heading[0] + " " + re.sub("#$", r"\\#", inline.to_markdown_line(heading[1]))]
    if _is_list(block):
        return [mark + inline.to_markdown_paragraph(text) for mark, text in _items(block)]
    return _prose(block, inline.to_markdown_paragraph, Table.to_markdown)


def _html_parts(block: Block) -> list[str]:
    if block.problem:
        return [_html_note(NOTES[block.problem]), f"<pre>{escape(block.text)}</pre>"]
    if block.kind == "Code":
        return [f"<pre><code>{escape(_code(block)[1])}</code></pre>"]
    if latex := _formula(block):
        return [f'<p class="math">\\[{escape(latex)}\\]</p>']
    if heading := _heading(block):
        return [f"<h{heading[0]}>{inline.to_html(heading[1])}</h{heading[0]}>"]
    return _prose(block, lambda text: f"<p>{inline.to_html(text)}</p>", Table.to_html)


def _html_items(block: Block) -> list[str]:
    """An item's own label stays in its text, where a browser cannot renumber it."""
    return [
        f"<li{_attributes(block)}>{inline.to_html(text)}</li>"
        if mark == "- "
        else f'<li class="labelled"{_attributes(block)}>{mark}{inline.to_html(text)}</li>'
        for mark, text in _items(block)
    ]


def _attributes(block: Block) -> str:
    values = {"kind": block.kind, "box": " ".join(map(str, block.box or ())), "problem": block.problem}
    return "".join(f' data-{name}="{escape(value)}"' for name, value in values.items() if value)


def _markdown_note(note: str) -> str:
    """The note may quote an error, which is no Markdown."""
    literal = re.sub(r"[\\`*_$<]", r"\\\g<0>", " ".join(note.split()))
    return f"> **{inline.to_markdown_line(literal)}**"


def _html_note(note: str) -> str:
    return f'<p class="note">{escape(note)}</p>'


def _fence(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _code(block: Block) -> tuple[str, str]:
    """The language, and the code without the model's own fence."""
    fenced = FENCED.fullmatch(block.text)
    return (fenced[1], fenced[2]) if fenced else ("", block.text)


def _formula(block: Block) -> str | None:
    """The LaTeX of a block that is one formula. One that mixes words and math is prose."""
    if block.kind != "Formula":
        return None
    if display := DISPLAY_MATH.fullmatch(block.text):
        return (display[1] or display[2]).strip()
    outside_words = WORDS_IN_MATH.sub("", block.text)
    return None if inline.MATH.search(outside_words) or DISPLAY_MATH.search(outside_words) else block.text


def _heading(block: Block) -> tuple[int, str] | None:
    if block.kind not in HEADING_LEVELS or block.table or not block.text:
        return None
    marked = re.match("(#{1,6}) +", block.text)
    return (len(marked[1]), block.text[marked.end() :]) if marked else (HEADING_LEVELS[block.kind], block.text)


def _is_list(block: Block) -> bool:
    return block.kind == "List-item" and bool(block.text) and not block.problem and not block.table


def _items(block: Block) -> list[tuple[str, str]]:
    """Each item's bullet or number, if it has one, and its text."""
    parts = ["", *LIST_MARK.split(block.text)]
    return [(mark, text.strip()) for mark, text in zip(parts[::2], parts[1::2], strict=True) if mark or text.strip()]


def _prose(block: Block, write_paragraph: Callable[[str], str], write_table: Callable[[Table], str]) -> list[str]:
    def paragraphs(text: str) -> list[str]:
        return [write_paragraph(each.strip()) for each in re.split(r"\n\s*\n", text) if each.strip()]

    if block.table and (found := TABLE.search(block.text)):
        before, after = block.text[: found.start()], block.text[found.end() :]
        return [*paragraphs(before), write_table(block.table), *paragraphs(after)]
    return paragraphs(block.text)
