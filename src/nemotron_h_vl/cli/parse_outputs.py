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
# These forms are one file each. The others are folders.
TEXT_WRITERS = {"markdown": Document.to_markdown, "html": Document.to_html, "json": Document.to_json}


def output_names(sources: Iterable[str]) -> dict[str, str]:
    """A file's stem. Where inputs share it, their whole names, and then as many of their folders as tell them apart."""
    choices = {source: _names_by_length(source) for source in _without_repeats(sources)}
    while True:
        names = {source: remaining[0] for source, remaining in choices.items()}
        clashing = _clashing_sources(names)
        if not clashing:
            return names
        with_longer_names = [source for source in clashing if len(choices[source]) > 1]
        if not with_longer_names:
            raise ValueError(f"{', '.join(clashing)} would get the same names. Give each a run with its own --output.")
        for source in with_longer_names:
            del choices[source][0]


def _without_repeats(sources: Iterable[str]) -> list[str]:
    """A file that is named several times keeps its first spelling, at the place of its last mention."""
    spellings: dict[str | Path, str] = {}
    for source in sources:
        identity = source if is_url(source) else Path(source).resolve()
        first_spelling = spellings.pop(identity, source)
        spellings[identity] = first_spelling
    return list(spellings.values())


def _names_by_length(source: str) -> list[str]:
    if is_url(source, ("data:",)):
        return ["document"]
    if is_url(source):
        url = urlsplit(source)
        path = Path(f"/{url.hostname}/{unquote(url.path)}")
    else:
        path = Path(source).absolute()
    longer_names = ["-".join(path.parts[-count:]) for count in range(1, len(path.parts))]
    return [path.stem, *longer_names]


def _clashing_sources(names: dict[str, str]) -> list[str]:
    counts = Counter(name.casefold() for name in names.values())  # some file systems ignore case
    return [source for source, name in names.items() if counts[name.casefold()] > 1]


def is_folder(form: str) -> bool:
    return form not in TEXT_WRITERS


def write_output(form: str, path: Path, document: Document, file: PageFile) -> None:
    if not is_folder(form):
        write_text(path, TEXT_WRITERS[form](document))
        return
    path.mkdir()
    digits = len(str(len(file.sizes)))  # names are padded, to sort in order
    for page in document.pages:
        if page.error is not None:
            continue
        name = f"page-{page.number:0{digits}}"
        if form == "draw":
            draw_on(file.read(page.number), page).save(path / f"{name}.png")
        else:
            tables = [block.table for block in page.blocks if block.table]
            for number, table in enumerate(tables, 1):
                write_text(path / f"{name}-table-{number}.csv", table.to_csv())
