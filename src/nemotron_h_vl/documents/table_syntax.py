"""Find and read a block's tables: a LaTeX tabular, or the Markdown in a chart."""

import re
from collections.abc import Iterable

from nemotron_h_vl.documents import inline
from nemotron_h_vl.documents.latex_tables import read_tabular
from nemotron_h_vl.documents.table_layout import lay_out, unplaced_cell
from nemotron_h_vl.documents.tables import Cell, Table

BEGIN = r"\\begin\{tabular\}"
END = r"\\end\{tabular\}"
NEITHER = rf"(?:(?!{BEGIN}|{END}).)*"
WHOLE_TABULAR = rf"{BEGIN}{NEITHER}(?:{BEGIN}{NEITHER}{END}{NEITHER})*{END}"  # its cells may hold others
# The last one reaches as far as it can, so that an end too many or too few is noticed.
TABULAR = rf"(?s:{WHOLE_TABULAR}(?={NEITHER}{BEGIN})|{BEGIN}(?:.*{END}|.*))"
PIPE_TABLE = r"^\|.*\n\|[ :]*-[-:| ]*$(?:\n\|(?:(?!</chart>).)*)*"
TABLE = re.compile(f"{TABULAR}|{PIPE_TABLE}", re.MULTILINE)
COMMAND = re.compile(r"\\[A-Za-z]+")
UNESCAPED_PIPE = re.compile(r"(?<!\\)\|")


def read_tables(text: str) -> tuple[Table, ...]:
    """One for each match of `TABLE`. Raises ValueError where a table would lose some of its source."""
    return tuple(_read_table(source) for source in TABLE.findall(text))


def unknown_commands(tables: Iterable[Table]) -> list[str]:
    """The LaTeX commands that are left in the cells, outside math and code, each once."""
    found = []
    for table in tables:
        for cell in table.cells:
            found += COMMAND.findall(inline.VERBATIM.sub(" ", cell.markdown))
    return list(dict.fromkeys(found))


def _read_table(source: str) -> Table:
    try:
        rows = _read_pipe_table(source) if source.startswith("|") else read_tabular(source)
    except RecursionError as error:
        raise ValueError("The table is nested too deeply.") from error
    return lay_out(rows)


def _read_pipe_table(source: str) -> list[list[Cell]]:
    """Not with markdown-it, which drops the cells past the header's width."""
    header, _rule, *body = source.strip().split("\n")
    rows = [_read_pipe_row(header, is_header=True)]
    rows += [_read_pipe_row(line, is_header=False) for line in body]
    return rows


def _read_pipe_row(line: str, is_header: bool) -> list[Cell]:
    texts = UNESCAPED_PIPE.split(line.strip())[1:]
    if not texts[-1]:  # the closing pipe is optional
        texts.pop()
    return [unplaced_cell(text.strip(), is_header=is_header) for text in texts]
