"""Give rows of cells, some of which span several rows or columns, their places in a grid."""

from dataclasses import replace
from itertools import product

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.tables import Cell, Table

MAX_COLUMNS = 1000  # HTML's limit for a span, and a garbled number must not fill the memory


def unplaced_cell(markdown: str, *, row_span: int = 1, column_span: int = 1, is_header: bool = False) -> Cell:
    """`lay_out` gives it a row and a column."""
    return Cell(
        row=0,
        column=0,
        row_span=row_span,
        column_span=column_span,
        is_header=is_header,
        text=inline.to_plain(markdown),
        markdown=markdown,
    )


def lay_out(rows: list[list[Cell]]) -> Table:
    width = max(map(_row_width, rows), default=0)
    if not 0 < width <= MAX_COLUMNS or any(map(_has_span_below_one, rows)):
        raise ValueError(f"A span is below 1, or the table's {width} columns are not from 1 to {MAX_COLUMNS}.")
    grid = _Grid(len(rows), width)
    for row_index, row in enumerate(rows):
        grid.add_row(row_index, row)
    return grid.to_table()


def _row_width(row: list[Cell]) -> int:
    return sum(cell.column_span for cell in row)


def _has_span_below_one(row: list[Cell]) -> bool:
    return any(cell.row_span < 1 or cell.column_span < 1 for cell in row)


class _Grid:
    """Is filled a row at a time, from the top."""

    def __init__(self, height: int, width: int) -> None:
        self.height = height
        self.width = width
        self.cells: list[Cell] = []
        self.covered: dict[int, int] = {}  # for each column that a cell reaches into in this row, its index in `cells`

    def add_row(self, row_index: int, row: list[Cell]) -> None:
        self._release_finished_spans(row_index)
        omits_blanks = self._omits_blanks(row)
        column = 0
        for cell in row:
            while omits_blanks and column in self.covered:
                column += 1
            self._place(cell, row_index, column)
            column += cell.column_span

    def to_table(self) -> Table:
        """With an empty cell in each place that is left over."""
        free = set(product(range(self.height), range(self.width)))
        for cell in self.cells:
            rows = range(cell.row, cell.row + cell.row_span)
            columns = range(cell.column, cell.column + cell.column_span)
            free.difference_update(product(rows, columns))
        cells = self.cells + [Cell(row=row, column=column) for row, column in free]
        cells.sort(key=lambda cell: (cell.row, cell.column))
        return Table(rows=self.height, columns=self.width, cells=tuple(cells))

    def _release_finished_spans(self, row_index: int) -> None:
        for column, index in list(self.covered.items()):
            cell = self.cells[index]
            if cell.row + cell.row_span <= row_index:
                del self.covered[column]

    def _omits_blanks(self, row: list[Cell]) -> bool:
        """LaTeX has a blank cell under a row span, and the model may leave it out.

        It has done so if the row is short enough to go around the spans, and would otherwise put text under one.
        """
        if _row_width(row) + len(self.covered) > self.width:
            return False
        texts = []
        for cell in row:
            texts += [cell.markdown] * cell.column_span
        return any(text for column, text in enumerate(texts) if column in self.covered)

    def _place(self, cell: Cell, row_index: int, first_column: int) -> None:
        columns = range(first_column, first_column + cell.column_span)
        spans_from_above = {self.covered[column] for column in columns if column in self.covered}
        if spans_from_above and not cell.markdown:
            return
        for index in spans_from_above:  # text where a span was to go ends the span
            self._end_span(index, row_index)
        for column in columns:
            self.covered[column] = len(self.cells)
        row_span = min(cell.row_span, self.height - row_index)
        self.cells.append(replace(cell, row=row_index, column=first_column, row_span=row_span))

    def _end_span(self, index: int, row_index: int) -> None:
        cell = self.cells[index]
        self.cells[index] = replace(cell, row_span=row_index - cell.row)
        self.covered = {column: other for column, other in self.covered.items() if other != index}
