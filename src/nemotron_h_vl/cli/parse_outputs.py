"""The files that `parse` writes for one input."""

from dataclasses import replace
from pathlib import Path

from nemotron_h_vl.cli.parse_store import write_text
from nemotron_h_vl.documents import Document, RenderOptions
from nemotron_h_vl.documents.drawing import draw_on
from nemotron_h_vl.documents.page_files import PageFile
from nemotron_h_vl.documents.pictures import picture_links, write_pictures

SUFFIXES = {
    "pictures": ".pictures",
    "markdown": ".md",
    "html": ".html",
    "json": ".json",
    "csv": ".tables",
    "draw": ".boxes",
}
RENDERED = {"markdown": Document.to_markdown, "html": Document.to_html}
FROM_PIXELS = ("draw", "pictures")


def is_folder(form: str) -> bool:
    return form not in (*RENDERED, "json")


class Outputs:
    """`stem` is their path without the suffixes."""

    def __init__(self, stem: Path, forms: set[str], options: RenderOptions) -> None:
        self.paths = {form: stem.with_name(stem.name + suffix) for form, suffix in SUFFIXES.items() if form in forms}
        self._options = options

    def style(self, form: str) -> object:
        """The options that change this form, as JSON values."""
        if form in RENDERED:
            return [vars(self._options), "pictures" in self.paths]
        return self._options.leave_out if form in ("csv", "pictures") else None

    def write(self, form: str, path: Path, document: Document, file: PageFile | None) -> None:
        """Only the forms FROM_PIXELS need the `file`."""
        if is_folder(form):
            path.mkdir()
        if form in RENDERED:
            write_text(path, RENDERED[form](document, self._with_links(document)))
        elif form == "json":
            write_text(path, document.to_json())
        elif form == "csv":
            self._write_tables(path, document, len(file.sizes) if file else document.pages[-1].number)
        elif form == "pictures":
            assert file
            write_pictures(file, document, path, self._options)
        else:
            assert file
            _draw_pages(path, document, file)

    def _with_links(self, document: Document) -> RenderOptions:
        if "pictures" not in self.paths:
            return self._options
        return replace(self._options, pictures=picture_links(document, self.paths["pictures"].name, self._options))

    def _write_tables(self, folder: Path, document: Document, page_count: int) -> None:
        for page in document.pages:
            tables = [table for block in page.blocks if self._options.keeps(block) for table in block.tables]
            for number, table in enumerate(tables, 1):
                write_text(folder / f"{_page_name(page.number, page_count)}-table-{number}.csv", table.to_csv())


def _draw_pages(folder: Path, document: Document, file: PageFile) -> None:
    for page in document.pages:
        if page.error is None:
            image = file.read(file.check_number(page.number), page.dpi).image
            draw_on(image, page).save(folder / f"{_page_name(page.number, len(file.sizes))}.png")


def _page_name(number: int, page_count: int) -> str:
    """Padded, to sort in order."""
    return f"page-{number:0{len(str(page_count))}d}"
