"""The files that `parse` writes for one input, and their names."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nemotron_h_vl.cli.progress import write_text
from nemotron_h_vl.documents import Document
from nemotron_h_vl.documents.drawing import draw_on
from nemotron_h_vl.documents.page_files import PageFile
from nemotron_h_vl.media.files import is_url

SUFFIXES = {"markdown": ".md", "html": ".html", "json": ".json", "csv": ".tables", "draw": ".boxes"}
WRITERS = {"markdown": Document.to_markdown, "html": Document.to_html, "json": Document.to_json}


def output_names(sources: Iterable[str]) -> dict[str, str]:
    """A file's stem. Where inputs share it, their whole names, and then as many of their folders as tell them apart."""
    first = {source if is_url(source) else Path(source).resolve(): source for source in reversed(list(sources))}
    choices = {source: _names_by_length(source) for source in reversed(first.values())}
    while True:
        counts = Counter(names[0].casefold() for names in choices.values())  # some file systems ignore case
        clashing = [source for source, names in choices.items() if counts[names[0].casefold()] > 1]
        if not clashing:
            return {source: names[0] for source, names in choices.items()}
        if not (longer := [source for source in clashing if choices[source][1:]]):
            raise ValueError(f"{', '.join(clashing)} would get the same names. Give each a run with its own --output.")
        for source in longer:
            del choices[source][0]


def _names_by_length(source: str) -> list[str]:
    if is_url(source, ("data:",)):
        return ["document"]
    url = urlsplit(source) if is_url(source) else None
    path = Path(f"/{url.hostname}/{unquote(url.path)}") if url else Path(source).absolute()
    return [path.stem, *("-".join(path.parts[-count:]) for count in range(1, len(path.parts)))]


def write_output(form: str, path: Path, document: Document, file: PageFile) -> None:
    if form in WRITERS:
        write_text(path, WRITERS[form](document))
        return
    path.mkdir()
    for page in (page for page in document.pages if page.error is None):
        name = f"page-{page.number:0{len(str(len(file.sizes)))}}"  # padded, to sort in order
        if form == "draw":
            draw_on(file.read(page.number), page).save(path / f"{name}.png")
        else:
            for index, table in enumerate((block.table for block in page.blocks if block.table), 1):
                write_text(path / f"{name}-table-{index}.csv", table.to_csv())
