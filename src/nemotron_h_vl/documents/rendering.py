"""Blocks as Markdown and as HTML. A block's class decides its form, so "> 5 mg" in a paragraph is no quotation."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from typing import NamedTuple
from urllib.parse import quote

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.blocks import KINDS, Block
from nemotron_h_vl.documents.table_syntax import TABLE
from nemotron_h_vl.documents.tables import Table

HEADING_LEVELS = {"Title": 1, "Section-header": 2}
NOTES = {"unparsed": "This output could not be parsed:", "cut_off": "This output is unfinished:"}
FENCED = re.compile(r"```(?P<language>[\w+#-]*)\n(?P<code>(?:(?!```).)*?)\n?```", re.DOTALL)
DISPLAY_MATH = re.compile(r"\$\$((?:(?!\$\$).)+)\$\$|\\\[((?:(?!\\\]).)+)\\\]", re.DOTALL)
WORDS_IN_MATH = re.compile(r"\\(?:text[a-z]*|mbox)\{(?:[^{}]|\{[^{}]*\})*\}")  # which may hold math again
LIST_MARK = re.compile(r"^[ \t]*(- |[0-9]{1,9}[.)] )", re.MULTILINE)
BLANK_LINE = re.compile(r"\n\s*\n")
STYLE = """body { font-family: sans-serif; line-height: 1.4; max-width: 60em; margin: 2em auto; padding: 0 1em }
section + section { border-top: 1px solid #bbb; margin-top: 2em }
table { border-collapse: collapse; margin: 1em 0 }
td, th { border: 1px solid #bbb; padding: 0.2em 0.6em }
pre { white-space: pre-wrap }
.labelled { list-style: none }
.note { color: #b00020; font-weight: bold }"""


@dataclass(frozen=True, kw_only=True)
class RenderOptions:
    """How a document is written as Markdown or HTML. Its JSON always has everything.

    `leave_out` names classes of blocks, in any case. `mark_pages` puts each page's number ahead of it. `html_tables`
    writes the tables within Markdown as HTML, which keeps their spans. `pictures` gives the path of a saved image, as
    seen from the written file, for a page's number and the index of a block in `page.blocks`.
    """

    leave_out: Collection[str] = ()
    mark_pages: bool = False
    html_tables: bool = False
    pictures: Mapping[tuple[int, int], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [self.leave_out] if isinstance(self.leave_out, str) else self.leave_out
        kinds = {_kind_named(name) for name in names}
        object.__setattr__(self, "leave_out", tuple(sorted(kinds)))
        for name in ("mark_pages", "html_tables"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def keeps(self, block: Block) -> bool:
        return block.kind not in self.leave_out


def _kind_named(name: str) -> str:
    for kind in KINDS:
        if str(name).strip().replace("_", "-").casefold() == kind.casefold():
            return kind
    raise ValueError(f"There is no class {name!r} to leave out. The classes are {', '.join(KINDS)}.")


class PageContent(NamedTuple):
    number: int
    width: int
    height: int
    blocks: Sequence[Block]
    note: str | None  # what a reader must be told after the blocks


class Passage(NamedTuple):
    block: Block
    picture: str | None  # the URL of its saved image


class Heading(NamedTuple):
    level: int
    text: str


class Code(NamedTuple):
    language: str
    text: str


class ListItem(NamedTuple):
    mark: str  # a bullet or a number with its space, or nothing
    text: str


def to_markdown(pages: Iterable[PageContent], options: RenderOptions | None = None) -> str:
    options = options or RenderOptions()
    parts = []
    for page in pages:
        if options.mark_pages:
            parts.append(f"<!-- page {page.number:d} -->")
        for block, picture in _passages(page, options):
            if picture:
                parts.append(f"![{inline.to_markdown_line(block.kind or '')}]({picture})")
            parts += _markdown_parts(block, Table.to_html if options.html_tables else Table.to_markdown)
        if page.note:
            parts.append(_markdown_note(page.note))
    return "\n".join(part + "\n" for part in parts if part)


def to_html(title: str, pages: Iterable[PageContent], options: RenderOptions | None = None) -> str:
    options = options or RenderOptions()
    return _html_file(title, "\n".join(_html_section(page, options) for page in pages))


def _passages(page: PageContent, options: RenderOptions) -> list[Passage]:
    passages = []
    for index, block in enumerate(page.blocks):
        if options.keeps(block):
            path = options.pictures.get((page.number, index))
            passages.append(Passage(block, quote(path) if path else None))
    return passages


def _html_section(page: PageContent, options: RenderOptions) -> str:
    lines = []
    if options.mark_pages:
        lines.append(f'<p class="page-number">Page {page.number:d}</p>')
    for is_list, group in groupby(_passages(page, options), lambda passage: _is_list(passage.block)):
        if is_list:
            lines += _html_list(passage.block for passage in group)
        else:
            lines += [_html_block(*passage) for passage in group]
    if page.note:
        lines.append(_html_note(page.note))
    content = "\n".join(lines)
    return f'<section id="page-{page.number:d}" data-size="{page.width:d} {page.height:d}">\n{content}\n</section>'


def _html_file(title: str, body: str) -> str:
    head = f'<meta charset="utf-8">\n<title>{escape(title)}</title>\n<style>\n{STYLE}\n</style>'
    return f"<!DOCTYPE html>\n<html>\n<head>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n"


def _markdown_parts(block: Block, write_table: Callable[[Table], str]) -> list[str]:
    if block.problem:
        return [_markdown_note(NOTES[block.problem]), _markdown_code(Code("", block.text))]
    if not block.text:
        return []
    if block.kind == "Code":
        return [_markdown_code(_code(block))]
    latex = _formula(block)
    if latex:
        return [inline.safe_math(f"$${latex}$$")]
    heading = _heading(block)
    if heading:
        return [_markdown_heading(heading)]
    if _is_list(block):
        return [item.mark + inline.to_markdown_paragraph(item.text) for item in _list_items(block)]
    return _prose(block, inline.to_markdown_paragraph, write_table)


def _markdown_heading(heading: Heading) -> str:
    text = inline.to_markdown_line(heading.text)
    text = re.sub("#$", r"\\#", text)  # a last # would be taken as the heading's closing mark
    return "#" * heading.level + " " + text


def _markdown_code(code: Code) -> str:
    """The fence is longer than any run of backticks in the code."""
    longest_run = max(map(len, re.findall("`+", code.text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{code.language}\n{code.text}\n{fence}"


def _markdown_note(note: str) -> str:
    """The note may quote an error, which is no Markdown."""
    one_line = " ".join(note.split())
    literal = re.sub(r"[\\`*_$<]", r"\\\g<0>", one_line)
    return f"> **{inline.to_markdown_line(literal)}**"


def _html_block(block: Block, picture: str | None) -> str:
    content = "".join(_html_parts(block))
    if picture:
        content = f'<img src="{picture}" alt="{escape(block.kind or "")}">{content}'
    return f"<div{_html_attributes(block)}>{content}</div>"


def _html_parts(block: Block) -> list[str]:
    if block.problem:
        return [_html_note(NOTES[block.problem]), f"<pre>{escape(block.text)}</pre>"]
    if block.kind == "Code":
        return [f"<pre><code>{escape(_code(block).text)}</code></pre>"]
    latex = _formula(block)
    if latex:
        return [f'<p class="math">\\[{escape(latex)}\\]</p>']
    heading = _heading(block)
    if heading:
        return [f"<h{heading.level}>{inline.to_html(heading.text)}</h{heading.level}>"]
    return _prose(block, _html_paragraph, Table.to_html)


def _html_paragraph(text: str) -> str:
    return f"<p>{inline.to_html(text)}</p>"


def _html_list(blocks: Iterable[Block]) -> list[str]:
    """An item's own label stays in its text, where a browser cannot renumber it."""
    lines = []
    for block in blocks:
        attributes = _html_attributes(block)
        for item in _list_items(block):
            text = inline.to_html(item.text)
            if item.mark == "- ":
                lines.append(f"<li{attributes}>{text}</li>")
            else:
                lines.append(f'<li class="labelled"{attributes}>{item.mark}{text}</li>')
    return ["<ul>", *lines, "</ul>"]


def _html_attributes(block: Block) -> str:
    box = " ".join(map(str, block.box or ()))
    values = {"kind": block.kind, "box": box, "problem": block.problem}
    return "".join(f' data-{name}="{escape(value)}"' for name, value in values.items() if value)


def _html_note(note: str) -> str:
    return f'<p class="note">{escape(note)}</p>'


def _code(block: Block) -> Code:
    """Without the model's own fence."""
    fenced = FENCED.fullmatch(block.text)
    if fenced:
        return Code(fenced["language"], fenced["code"])
    return Code("", block.text)


def _formula(block: Block) -> str | None:
    """The LaTeX of a block that is one formula. One that mixes words and math is prose."""
    if block.kind != "Formula":
        return None
    display = DISPLAY_MATH.fullmatch(block.text)
    if display:
        return (display[1] or display[2]).strip()
    outside_words = WORDS_IN_MATH.sub("", block.text)
    if inline.MATH.search(outside_words) or DISPLAY_MATH.search(outside_words):
        return None
    return block.text


def _heading(block: Block) -> Heading | None:
    """A level that the model wrote outranks that of the block's class."""
    if block.kind not in HEADING_LEVELS or block.table or not block.text:
        return None
    hashes = re.match("(#{1,6}) +", block.text)
    if hashes:
        return Heading(len(hashes[1]), block.text[hashes.end() :])
    return Heading(HEADING_LEVELS[block.kind], block.text)


def _is_list(block: Block) -> bool:
    return block.kind == "List-item" and bool(block.text) and not block.problem and not block.table


def _list_items(block: Block) -> list[ListItem]:
    unmarked, *marks_and_texts = LIST_MARK.split(block.text)
    items = []
    if unmarked.strip():
        items.append(ListItem("", unmarked.strip()))
    for mark, text in zip(marks_and_texts[::2], marks_and_texts[1::2], strict=True):
        items.append(ListItem(mark, text.strip()))
    return items


def _prose(block: Block, write_paragraph: Callable[[str], str], write_table: Callable[[Table], str]) -> list[str]:
    """The block's paragraphs, with its table in its place among them."""

    def paragraphs(text: str) -> list[str]:
        return [write_paragraph(each.strip()) for each in BLANK_LINE.split(text) if each.strip()]

    if not block.table:
        return paragraphs(block.text)
    table_source = TABLE.search(block.text)
    if not table_source:
        return paragraphs(block.text)
    before = block.text[: table_source.start()]
    after = block.text[table_source.end() :]
    return [*paragraphs(before), write_table(block.table), *paragraphs(after)]
