"""Blocks as Markdown and as HTML. A block's class decides its form, so "> 5 mg" in a paragraph is no quotation."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from itertools import groupby, islice
from typing import NamedTuple
from urllib.parse import quote

from nemotron_h_vl.documents import charts, inline
from nemotron_h_vl.documents.blocks import KINDS, Block
from nemotron_h_vl.documents.continuations import join_continued
from nemotron_h_vl.documents.formulas import latex_of
from nemotron_h_vl.documents.lists import BLANK_LINE, ListItem, is_list, nest_items
from nemotron_h_vl.documents.table_syntax import TABLE, unknown_commands
from nemotron_h_vl.documents.tables import Table

HEADING_LEVELS = {"Title": 1, "Section-header": 2}
NOTES = {"unparsed": "This output could not be parsed:", "cut_off": "This output is unfinished:"}
FENCED = re.compile(r"```(?P<language>[\w+#-]*)\n(?P<code>(?:(?!```).)*?)\n?```", re.DOTALL)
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


def to_markdown(pages: Iterable[PageContent], options: RenderOptions | None = None) -> str:
    options = options or RenderOptions()
    write_table = Table.to_html if options.html_tables else Table.to_markdown
    parts = []
    for page in _with_sentences_joined(pages, options):
        if options.mark_pages:
            parts.append(f"<!-- page {page.number:d} -->")
        for passage in _passages(page, options):
            if isinstance(passage, list):
                parts += _markdown_list(passage)
            else:
                parts += [_markdown_picture(passage), *_markdown_parts(passage.block, write_table)]
        if page.note:
            parts.append(_markdown_note(page.note))
    return "\n".join(part + "\n" for part in parts if part)


def to_html(title: str, pages: Iterable[PageContent], options: RenderOptions | None = None) -> str:
    options = options or RenderOptions()
    sections = [_html_section(page, options) for page in _with_sentences_joined(pages, options)]
    return _html_file(title, "\n".join(sections))


def _with_sentences_joined(pages: Iterable[PageContent], options: RenderOptions) -> list[PageContent]:
    """Across pages too, unless some text is missing between them, or their marks would then be wrong."""
    runs: list[list[PageContent]] = []
    for page in pages:
        follows_on = runs and runs[-1][-1].number + 1 == page.number and not runs[-1][-1].note
        if follows_on and not options.mark_pages:
            runs[-1].append(page)
        else:
            runs.append([page])
    joined = []
    for run in runs:
        blocks = iter(join_continued((block for page in run for block in page.blocks), options.keeps))
        joined += [page._replace(blocks=list(islice(blocks, len(page.blocks)))) for page in run]
    return joined


def _passages(page: PageContent, options: RenderOptions) -> list[Passage | list[ListItem]]:
    """The blocks that are kept. Neighbouring ones that hold items are one list."""
    kept = []
    for index, block in enumerate(page.blocks):
        if options.keeps(block):
            path = options.pictures.get((page.number, index))
            url = quote(path, errors="surrogateescape") if path else None  # a file's name need not be UTF-8
            if url and is_list(block):  # the picture goes ahead of the list
                kept += [Passage(replace(block, text=""), url), Passage(block, None)]
            else:
                kept.append(Passage(block, url))

    passages: list[Passage | list[ListItem]] = []
    for holds_items, group in groupby(kept, lambda passage: is_list(passage.block)):
        if holds_items:
            passages.append(nest_items((passage.block for passage in group), page.width))
        else:
            passages += group
    return passages


def _html_section(page: PageContent, options: RenderOptions) -> str:
    lines = []
    if options.mark_pages:
        lines.append(f'<p class="page-number">Page {page.number:d}</p>')
    for passage in _passages(page, options):
        lines.append(_html_list(passage) if isinstance(passage, list) else _html_block(*passage))
    if page.note:
        lines.append(_html_note(page.note))
    content = "\n".join(lines)
    return f'<section id="page-{page.number:d}" data-size="{page.width:d} {page.height:d}">\n{content}\n</section>'


def _html_file(title: str, body: str) -> str:
    head = f'<meta charset="utf-8">\n<title>{escape(title)}</title>\n<style>\n{STYLE}\n</style>'
    return f"<!DOCTYPE html>\n<html>\n<head>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n"


def _markdown_parts(block: Block, write_table: Callable[[Table], str]) -> list[str]:
    if block.problem in NOTES:
        return [_markdown_note(NOTES[block.problem]), _markdown_code(Code("", block.text))]
    if not block.text:
        return []
    if block.kind == "Code":
        return [_markdown_code(_code(block))]
    latex = latex_of(block)
    if latex:
        return [inline.safe_math(f"$${latex}$$")]
    heading = _heading(block)
    if heading:
        return [_markdown_heading(heading)]
    return _prose(block, inline.to_markdown_paragraph, write_table, _markdown_note)


def _markdown_picture(passage: Passage) -> str:
    if not passage.picture:
        return ""
    return f"![{inline.to_markdown_line(passage.block.kind or '')}]({passage.picture})"


def _markdown_list(items: Iterable[ListItem], indent: str = "") -> list[str]:
    """An item's children line up with its text. Under one that is no item to Markdown, an indent would make code."""
    parts = []
    for item in items:
        text = inline.to_markdown_paragraph(item.text)
        parts.append(textwrap.indent(item.mark + text, indent))
        parts += _markdown_list(item.children, indent + " " * len(item.mark) if text else indent)
    return parts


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
    if block.problem in NOTES:
        return [_html_note(NOTES[block.problem]), f"<pre>{escape(block.text)}</pre>"]
    if block.kind == "Code":
        return [f"<pre><code>{escape(_code(block).text)}</code></pre>"]
    latex = latex_of(block)
    if latex:
        return [f'<p class="math">\\[{escape(latex)}\\]</p>']
    heading = _heading(block)
    if heading:
        return [f"<h{heading.level}>{inline.to_html(heading.text)}</h{heading.level}>"]
    return _prose(block, _html_paragraph, Table.to_html, _html_note)


def _html_paragraph(text: str) -> str:
    return f"<p>{inline.to_html(text)}</p>"


def _html_list(items: Iterable[ListItem]) -> str:
    """An item's own label stays in its text, where a browser cannot renumber it."""
    lines = []
    for item in items:
        attributes = _html_attributes(item.block)
        content = inline.to_html(item.text)
        if item.children:
            content += "\n" + _html_list(item.children)
        if item.mark == "- ":
            lines.append(f"<li{attributes}>{content}</li>")
        else:
            lines.append(f'<li class="labelled"{attributes}>{item.mark}{content}</li>')
    return "\n".join(["<ul>", *lines, "</ul>"])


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


def _heading(block: Block) -> Heading | None:
    """A level that the model wrote outranks that of the block's class."""
    if block.kind not in HEADING_LEVELS or block.table or not block.text:
        return None
    hashes = re.match("(#{1,6}) +", block.text)
    if hashes:
        return Heading(len(hashes[1]), block.text[hashes.end() :])
    return Heading(HEADING_LEVELS[block.kind], block.text)


def _prose(
    block: Block,
    write_paragraph: Callable[[str], str],
    write_table: Callable[[Table], str],
    write_note: Callable[[str], str],
) -> list[str]:
    """The block's paragraphs, with its tables in their places among them."""

    def paragraphs(text: str) -> list[str]:
        if charts.is_chart(block.kind, block.text):
            text = charts.describe(text)
        return [write_paragraph(each.strip()) for each in BLANK_LINE.split(text) if each.strip()]

    parts = []
    if block.problem == "unknown_command":
        commands = ", ".join(unknown_commands(block.tables))
        parts.append(write_note(f"This table has LaTeX that was not understood: {commands}"))
    position = 0
    for table, source in zip(block.tables, TABLE.finditer(block.text), strict=False):
        parts += [*paragraphs(block.text[position : source.start()]), write_table(table)]
        position = source.end()
    return parts + paragraphs(block.text[position:])
