"""Read a table from a LaTeX tabular, or from the Markdown in a chart.

The LaTeX is loose: its cells hold Markdown, and a % or a $ may lack its backslash. So pylatexenc finds only the
structure, and text is cut from the source, where a command that is not known here stays as it was written.
"""

import re
from dataclasses import replace
from typing import Any

from pylatexenc import latex2text, latexwalker, macrospec

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.tables import Cell, Table

TABULAR = r"(?s:\\begin\{tabular\}(?:.*\\end\{tabular\}|.*))"
PIPE_TABLE = r"^\|.*\n\|[ :]*-[-:| ]*$(?:\n\|.*)*"
TABLE = re.compile(f"{TABULAR}|{PIPE_TABLE}", re.MULTILINE)
MAX_COLUMNS = 1000  # HTML's limit for a span, and a garbled number must not fill the memory

# Each command's arguments, as [ for an optional one and { for a required one.
RULES = {"hline": "", "toprule": "", "midrule": "", "bottomrule": "", "cline": "{"}
RULES |= {"cmidrule": "[{", "addlinespace": ""}
WRAPPERS = {"multicolumn": "{{{", "multirow": "[{[{[{", "thead": "[{", "makecell": "[{", "shortstack": "[{"}
WRAPPERS |= {"mbox": "{", "text": "{", "textbf": "{", "textit": "{", "emph": "{"}
EMPHASIS = {"textbf": "**", "textit": "*", "emph": "*"}
SPACES = {",": " ", ";": " ", ":": " ", " ": " ", "!": ""}
# The gap after a row, and the trim of a rule. The parser would take any [1] that opens a row for the first.
GAP_OR_TRIM = re.compile(
    r"(?:(?<=\\\\)|(?<=\\addlinespace))\[-?[\d.]+ ?(?:pt|e[mx]|[mc]m|in)\]|(?<=\\cmidrule)\([lr]+\)"
)
BARE_WIDTH = re.compile(r"(\\multirow\{\d+\})\*")
# What an argument that is thrown away may hold: alignments, widths and counts.
LAYOUT = re.compile(r"(?:[lcrtbpmXS|@*!=\s\d.{}\[\]-]|e[mx]|in|\\[a-z]*width)*")
SYMBOLS = latex2text.get_default_latex_context_db()
COMMANDS = macrospec.LatexContextDb()
COMMANDS.add_context_category(
    "tables",
    macros=[macrospec.MacroSpec(name, arguments) for name, arguments in (RULES | WRAPPERS).items()],
    environments=[macrospec.EnvironmentSpec("tabular", "[{")],
    specials=[macrospec.SpecialsSpec("&")],
)


def read_table(source: str) -> Table:
    """`source` is a match of `TABLE`. Raises ValueError where a table would lose some of it."""
    try:
        return _lay_out(_pipe_rows(source) if source.startswith("|") else _Tabular(source).rows())
    except (latexwalker.LatexWalkerError, RecursionError) as error:
        raise ValueError("The LaTeX is not well formed.") from error


def _cell(markdown: str, **more: Any) -> Cell:
    """Its place comes later."""
    return Cell(row=0, column=0, text=inline.to_plain(markdown), markdown=markdown, **more)


def _pipe_rows(source: str) -> list[list[Cell]]:
    """Not with markdown-it, which drops the cells past the header's width."""
    head, _, *body = (re.split(r"(?<!\\)\|", line.strip())[1:] for line in source.strip().split("\n"))
    return [
        [_cell(text.strip(), is_header=row is head) for text in (row if row[-1] else row[:-1])] for row in (head, *body)
    ]


class _Tabular:
    def __init__(self, source: str) -> None:
        self.source, self.marks = BARE_WIDTH.sub(r"\1{*}", GAP_OR_TRIM.sub("", source)), EMPHASIS

    def rows(self) -> list[list[Cell]]:
        # Hidden from the parser, at the same length: math within a cell, and what would open a comment or math.
        masked = inline.MATH.sub(
            lambda math: math[0] if "&" in math[0] or r"\\" in math[0] else "?" * len(math[0]), self.source
        )
        masked = re.sub(r"[%$]", "?", masked)
        nodes, _, _ = latexwalker.LatexWalker(masked, COMMANDS, tolerant_parsing=False).get_latex_nodes()
        if len(nodes) != 1 or not isinstance(nodes[0], latexwalker.LatexEnvironmentNode):
            raise ValueError("The source is not one tabular.")
        return [[self._cell(cell) for cell in row] for row in self._split(nodes[0])]

    def _split(self, tabular: Any) -> list[list[list[Any]]]:
        """The nodes of each cell of each row."""
        self._check_layout(tabular.nodeargd.argnlist)
        rows: list[list[list[Any]]] = [[[]]]
        for node in tabular.nodelist:
            if _command(node) == "\\":
                rows.append([[]])
            elif isinstance(node, latexwalker.LatexSpecialsNode):
                rows[-1].append([])
            elif _command(node) in RULES:
                self._check_layout(node.nodeargd.argnlist)
            else:
                rows[-1][-1].append(node)
        return rows if len(rows[-1]) > 1 or self._markdown(rows[-1][0]) else rows[:-1]

    def _cell(self, nodes: list[Any]) -> Cell:
        """Markdown cannot write all emphasis: `**a:**5` would show its stars. Such a cell goes without."""
        found: dict[str, Any] = {}
        cells = []
        for marks in ({}, EMPHASIS):
            self.marks = marks
            cells.append(_cell(self._markdown(nodes, found), **found))
        plain, marked = cells
        return marked if marked.text == plain.text else plain

    def _markdown(self, nodes: list[Any], found: dict[str, Any] | None = None) -> str:
        """`found` gains the spans, and whether the cell is a header."""
        solid = [node for node in nodes if self._source(node).strip()]
        if len(solid) == 1 and isinstance(solid[0], latexwalker.LatexGroupNode):
            return self._markdown(solid[0].nodelist, found)
        text = " ".join("".join(self._write(node, {} if found is None else found) for node in nodes).split())
        return re.sub(" ?<br> ?", "<br>", text)

    def _write(self, node: Any, found: dict[str, Any]) -> str:
        name = _command(node)
        if name == "\\":
            return "<br>"
        if name in SPACES:
            return SPACES[name]
        if name in WRAPPERS:
            *layout, content = node.nodeargd.argnlist
            self._check_layout(layout)
            if not isinstance(content, latexwalker.LatexGroupNode):
                raise ValueError(f"\\{name} has no content.")
            if name in ("multicolumn", "multirow"):
                count = next(
                    each
                    for each in layout
                    if isinstance(each, latexwalker.LatexGroupNode) and each.delimiters[0] == "{"
                )
                found[name.removeprefix("multi") + "_span"] = int(self._source(count)[1:-1])
            elif name == "thead":
                found["is_header"] = True
            text, mark = self._markdown(content.nodelist, found), self.marks.get(name, "")
            source = self._source(content)
            return " " * source[1].isspace() + (text and mark + text + mark) + " " * source[-2].isspace()
        if getattr(node, "environmentname", None) == "tabular":  # the usual way to break a cell's lines
            return "<br>".join(" ".join(map(self._markdown, row)) for row in self._split(node))
        if isinstance(node, latexwalker.LatexGroupNode) and not node.nodelist:  # it ends a command's name
            return ""
        symbol = getattr(SYMBOLS.get_macro_spec(name), "simplify_repl", None) if name.isalpha() else None
        if isinstance(symbol, str) and len(symbol) == 1:
            return f"\\{symbol}" if symbol in "\\*_`$<" else symbol + str(node.macro_post_space)
        return self._source(node)  # LaTeX's \$, \%, \& and \_ are Markdown's too

    def _check_layout(self, arguments: list[Any]) -> None:
        for argument in filter(None, arguments):
            if not isinstance(argument, latexwalker.LatexGroupNode) or not LAYOUT.fullmatch(self._source(argument)):
                raise ValueError(f"{self._source(argument)!r} stands where a width or an alignment belongs.")

    def _source(self, node: Any) -> str:
        return self.source[node.pos : node.pos + node.len]


def _command(node: Any) -> str:
    return getattr(node, "macroname", "")


def _lay_out(rows: list[list[Cell]]) -> Table:
    """LaTeX leaves a blank cell under a row span, and the model may leave it out."""
    widths = [sum(cell.column_span for cell in row) for row in rows]
    width = max(widths, default=0)
    if not 0 < width <= MAX_COLUMNS or any(min(cell.row_span, cell.column_span) < 1 for row in rows for cell in row):
        raise ValueError(f"A span is below 1, or the table's {width} columns are not from 1 to {MAX_COLUMNS}.")
    cells: list[Cell] = []
    spanning: dict[int, int] = {}  # for each column that a cell above reaches into, that cell's index
    for top, row in enumerate(rows):
        spanning = {left: index for left, index in spanning.items() if cells[index].row + cells[index].row_span > top}
        lacks_blanks, left = widths[top] + len(spanning) <= width and _meets_span(row, spanning), 0
        for cell in row:
            while lacks_blanks and left in spanning:
                left += 1
            places = range(left, left + cell.column_span)
            above, left = {spanning[place] for place in places if place in spanning}, places.stop
            if above and not cell.markdown:
                continue
            for index in above:  # text where a span was to go ends the span
                cells[index] = replace(cells[index], row_span=top - cells[index].row)
            spanning = {place: index for place, index in spanning.items() if index not in above}
            spanning |= dict.fromkeys(places, len(cells))
            cells.append(replace(cell, row=top, column=places.start, row_span=min(cell.row_span, len(rows) - top)))
    return _filled(cells, len(rows), width)


def _meets_span(row: list[Cell], spanning: dict[int, int]) -> bool:
    """Whether a span from above would run into text, if the row began at the first column and left no gaps."""
    texts = [cell.markdown for cell in row for _ in range(cell.column_span)]
    return any(text for place, text in enumerate(texts) if place in spanning)


def _filled(cells: list[Cell], rows: int, columns: int) -> Table:
    free = {(row, column) for row in range(rows) for column in range(columns)}
    for cell in cells:
        free -= {
            (cell.row + down, cell.column + right) for down in range(cell.row_span) for right in range(cell.column_span)
        }
    cells = [*cells, *(Cell(row=row, column=column) for row, column in free)]
    return Table(rows=rows, columns=columns, cells=tuple(sorted(cells, key=lambda cell: (cell.row, cell.column))))
