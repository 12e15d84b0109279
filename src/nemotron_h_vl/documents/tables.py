"""A table as a grid of cells, and its three written forms."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from nemotron_h_vl.documents import inline

# Some spreadsheets take the full-width signs too.
FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
DIGITS = r"(?:\d+(?:[.,' ]\d{3}|,\d\d)*(?:[.,]\d*)?|[.,]\d+)"
NUMBER_OR_DASH = re.compile(rf"[-+] ?[$€£¥]?{DIGITS}(?:[eE][-+]?\d+)? ?[%$€£¥]?|-+|\+")


@dataclass(frozen=True, kw_only=True)
class Cell:
    """`row` and `column` count from 0. `text` is `markdown` without its markup."""

    row: int
    column: int
    row_span: int = 1
    column_span: int = 1
    is_header: bool = False
    text: str = ""
    markdown: str = ""


@dataclass(frozen=True, kw_only=True)
class Table:
    """The cells are in reading order, and cover each place of the grid once."""

    rows: int
    columns: int
    cells: tuple[Cell, ...]

    def to_markdown(self) -> str:
        """Markdown has no spans, and needs a header, so the first row serves as one."""
        header, *body = self._grid(_markdown_cell)
        rule = ["---"] * self.columns
        lines = ["| " + " | ".join(row) + " |" for row in (header, rule, *body)]
        return "\n".join(lines)

    def to_html(self) -> str:
        rows = ["<tr>" + "".join(row) + "</tr>" for row in self._grid(_html_cell)]
        return "\n".join(["<table>", *rows, "</table>"])

    def to_csv(self) -> str:
        file = io.StringIO()
        csv.writer(file).writerows(self._grid(_csv_cell))
        return file.getvalue()

    def _grid(self, write: Callable[[Cell], str]) -> list[list[str]]:
        """A cell that spans several places is written in the first."""
        grid = [[""] * self.columns for _ in range(self.rows)]
        for cell in self.cells:
            grid[cell.row][cell.column] = write(cell)
        return grid


def _markdown_cell(cell: Cell) -> str:
    return inline.to_markdown_line(cell.markdown).replace("|", r"\|")


def _html_cell(cell: Cell) -> str:
    tag = "th" if cell.is_header else "td"
    attributes = ""
    if cell.row_span > 1:
        attributes += f' rowspan="{cell.row_span:d}"'
    if cell.column_span > 1:
        attributes += f' colspan="{cell.column_span:d}"'
    return f"<{tag}{attributes}>{inline.to_html(cell.markdown)}</{tag}>"


def _csv_cell(cell: Cell) -> str:
    """A spreadsheet takes what follows an apostrophe as text."""
    is_formula = FORMULA_START.match(cell.text) and not NUMBER_OR_DASH.fullmatch(cell.text)
    return "'" + cell.text if is_formula else cell.text
