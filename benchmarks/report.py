"""Print a table, and put it in the docs in place of the last one of its name."""

import re
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "speed.md"


def publish(name: str, caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], write: bool) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    text = "\n".join([caption, "", lines[0], "|---" * len(header) + "|", *lines[1:]])
    print(text)
    if write:
        start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
        page, count = re.subn(f"{start}.*?{end}", lambda _: f"{start}{text}\n{end}", PAGE.read_text(), flags=re.DOTALL)
        if not count:
            raise ValueError(f"{PAGE} has no place for the table {name!r}.")
        PAGE.write_text(page)
