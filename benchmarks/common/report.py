"""Markdown tables, and their places in the docs."""

from collections.abc import Sequence

from benchmarks import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = "|---" * len(header) + "|"
    return "\n".join([_line(header), rule, *map(_line, rows)])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_to_docs(name: str, text: str) -> None:
    """Replace what stands between the page's two comments of this name."""
    start = f"<!-- {name} -->\n"
    end = f"<!-- end of {name} -->"
    before, _, rest = PAGE.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{PAGE} has no place for the table {name!r}. Add the lines {start.strip()} and {end}.")
    PAGE.write_text(f"{before}{start}{text}\n{end}{after}")
