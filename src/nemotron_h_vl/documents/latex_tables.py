"""Read the cells of a LaTeX tabular, as Markdown.

The LaTeX is loose: its cells hold Markdown, and a % or a $ may lack its backslash. So pylatexenc finds only the
structure, and text is cut from the source, where a command that is not known here stays as it was written.
"""

import re
from dataclasses import dataclass

from pylatexenc import macrospec
from pylatexenc.latexwalker import (
    LatexEnvironmentNode,
    LatexGroupNode,
    LatexMacroNode,
    LatexNode,
    LatexSpecialsNode,
    LatexWalker,
    LatexWalkerError,
)

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.latex_commands import (
    BREAKS,
    DECLARATIONS,
    EMPHASIS,
    RULES,
    SPACES,
    TAGS,
    WRAPPERS,
    symbol_of,
)
from nemotron_h_vl.documents.table_layout import unplaced_cell
from nemotron_h_vl.documents.tables import Cell

CellNodes = list[LatexNode]

LINE_BREAK = "\\"  # the name of the command \\
MARKDOWN_SIGNS = "\\*_`$<~"

# The gap after a row, and the trim of a rule. The parser would take any [1] that opens a row for the first.
GAP_OR_TRIM = re.compile(
    r"(?:(?<=\\\\)|(?<=\\addlinespace))\[-?[\d.]+ ?(?:pt|e[mx]|[mc]m|in)\]|(?<=\\cmidrule)\([lr]+\)"
)
BARE_WIDTH = re.compile(r"(\\multirow\{\d+\})\*")
# What an argument that is thrown away may hold: alignments, widths and counts.
LAYOUT = re.compile(r"(?:[lcrtbpmXS|@*!=\s\d.{}\[\]-]|e[mx]|in|\\[a-z]*width)*")
COMMANDS = macrospec.LatexContextDb()
COMMANDS.add_context_category(
    "tables",
    macros=[macrospec.MacroSpec(name, arguments) for name, arguments in (RULES | WRAPPERS).items()],
    environments=[macrospec.EnvironmentSpec("tabular", "[{")],
    specials=[macrospec.SpecialsSpec("&")],
)


def read_tabular(source: str) -> list[list[Cell]]:
    """Each row's cells, which have no places yet. Raises ValueError where they would lose some of `source`."""
    source = GAP_OR_TRIM.sub("", source)
    source = BARE_WIDTH.sub(r"\1{*}", source)
    tabular = _parse(source)
    rows = []
    for row in _split(source, tabular):
        rows.append([_read_cell(source, nodes) for nodes in row])
    return rows


def _parse(source: str) -> LatexEnvironmentNode:
    """Math within a cell, and what would open a comment or math, are hidden from the parser, at the same length."""
    masked = inline.MATH.sub(_mask_math, source)
    masked = re.sub(r"[%$]", "?", masked)
    try:
        nodes, _, _ = LatexWalker(masked, COMMANDS, tolerant_parsing=False).get_latex_nodes()
    except LatexWalkerError as error:
        raise ValueError("The LaTeX is not well formed.") from error
    if len(nodes) != 1 or not isinstance(nodes[0], LatexEnvironmentNode):
        raise ValueError("The source is not one tabular.")
    return nodes[0]


def _mask_math(math: re.Match[str]) -> str:
    crosses_cells = "&" in math[0] or r"\\" in math[0]  # as the dollars of two prices do
    return math[0] if crosses_cells else "?" * len(math[0])


def _split(source: str, tabular: LatexEnvironmentNode) -> list[list[CellNodes]]:
    """The nodes of each cell of each row."""
    _check_layout(source, tabular.nodeargd.argnlist)
    rows = []
    row: list[CellNodes] = []
    cell: CellNodes = []
    for node in tabular.nodelist:
        command = _command(node)
        if command == LINE_BREAK:
            rows.append([*row, cell])
            row = []
            cell = []
        elif isinstance(node, LatexSpecialsNode):  # &
            row.append(cell)
            cell = []
        elif command in RULES:
            _check_layout(source, node.nodeargd.argnlist)
        else:
            cell.append(node)
    if row or _CellWriter(source).write(cell):  # the last row need not end in a line break
        rows.append([*row, cell])
    return rows


def _read_cell(source: str, nodes: CellNodes) -> Cell:
    """Markdown cannot write all emphasis: `**a:**5` would show its stars. Such a cell goes without."""
    writer = _CellWriter(source)
    cell = writer.make_cell(nodes)
    if not writer.has_emphasis:
        return cell
    plain = _CellWriter(source, keep_emphasis=False).make_cell(nodes)
    return cell if cell.text == plain.text else plain


@dataclass
class _CellWriter:
    """Writes one cell as Markdown, and notes what its commands say about it."""

    source: str
    keep_emphasis: bool = True
    has_emphasis: bool = False
    is_header: bool = False
    row_span: int = 1
    column_span: int = 1

    def make_cell(self, nodes: CellNodes) -> Cell:
        markdown = self.write(nodes)
        return unplaced_cell(markdown, row_span=self.row_span, column_span=self.column_span, is_header=self.is_header)

    def write(self, nodes: CellNodes) -> str:
        visible = [node for node in nodes if _text_of(self.source, node).strip()]
        if len(visible) == 1 and isinstance(visible[0], LatexGroupNode):
            return self.write(visible[0].nodelist)
        text = "".join(self._write_node(node) for node in nodes)
        text = " ".join(text.split())
        return re.sub(" ?<br> ?", "<br>", text)

    def _write_node(self, node: LatexNode) -> str:
        command = _command(node)
        if command in BREAKS:
            return "<br>"
        if command in DECLARATIONS:
            return ""
        if command in SPACES:
            return SPACES[command]
        if command in WRAPPERS:
            return self._write_wrapper(node)
        if isinstance(node, LatexEnvironmentNode) and node.environmentname == "tabular":
            return self._write_inner_tabular(node)
        if isinstance(node, LatexGroupNode):
            return self._write_group(node)
        symbol = symbol_of(command)
        if symbol is None:
            return _text_of(self.source, node)  # LaTeX's \$, \%, \& and \_ are Markdown's too
        if symbol in MARKDOWN_SIGNS:
            symbol = "\\" + symbol
        return symbol + str(node.macro_post_space)

    def _write_group(self, group: LatexGroupNode) -> str:
        """The braces stay, as they may be text, or hold the argument of an unknown command."""
        if not group.nodelist:  # {} ends a command's name
            return ""
        text = "".join(self._write_node(node) for node in group.nodelist)
        return text if _command(group.nodelist[0]) in DECLARATIONS else "{" + text + "}"

    def _write_wrapper(self, node: LatexMacroNode) -> str:
        command = _command(node)
        *layout, content = node.nodeargd.argnlist
        _check_layout(self.source, layout)
        if not isinstance(content, LatexGroupNode):
            raise ValueError(f"\\{command} has no content.")
        if command == "multicolumn":
            self.column_span = self._read_span(layout)
        elif command == "multirow":
            self.row_span = self._read_span(layout)
        elif command == "thead":
            self.is_header = True

        text = self.write(content.nodelist)
        if text and command in EMPHASIS and self.keep_emphasis:
            self.has_emphasis = True
            text = EMPHASIS[command] + text + EMPHASIS[command]
        elif text and command in TAGS:
            text = f"<{TAGS[command]}>{text}</{TAGS[command]}>"
        # A space inside the braces goes outside the stars, which must touch their text.
        braced = _text_of(self.source, content)
        if braced[1].isspace():
            text = " " + text
        if braced[-2].isspace():
            text += " "
        return text

    def _read_span(self, layout: list[LatexNode | None]) -> int:
        """The first required argument."""
        groups = [argument for argument in layout if isinstance(argument, LatexGroupNode)]
        required = [group for group in groups if group.delimiters[0] == "{"]
        return int(_text_of(self.source, required[0])[1:-1])

    def _write_inner_tabular(self, tabular: LatexEnvironmentNode) -> str:
        """The usual way to break a cell's lines. Spans and headers within it say nothing about the outer cell."""
        inner = _CellWriter(self.source, self.keep_emphasis)
        lines = []
        for row in _split(self.source, tabular):
            lines.append(" ".join(inner.write(nodes) for nodes in row))
        self.has_emphasis |= inner.has_emphasis
        return "<br>".join(lines)


def _check_layout(source: str, arguments: list[LatexNode | None]) -> None:
    """These arguments are thrown away, so they must hold no content. An optional one that is absent is None."""
    for argument in arguments:
        if argument is None:
            continue
        text = _text_of(source, argument)
        if not isinstance(argument, LatexGroupNode) or not LAYOUT.fullmatch(text):
            raise ValueError(f"{text!r} stands where a width or an alignment belongs.")


def _text_of(source: str, node: LatexNode) -> str:
    return source[node.pos : node.pos + node.len]


def _command(node: LatexNode) -> str:
    return getattr(node, "macroname", "")
