"""A parsed document, and the JSON that stores it."""

import json
from dataclasses import asdict, dataclass, fields
from types import UnionType
from typing import Any, TypeVar

from nemotron_h_vl.documents import rendering
from nemotron_h_vl.documents.blocks import Block, read_blocks
from nemotron_h_vl.documents.rendering import PageContent, RenderOptions
from nemotron_h_vl.documents.tables import Cell, Table

FORMAT = "nemotron-h-vl document"
FORMAT_VERSION = 1
# Keys that were added within the version. The JSON has them only where they are set.
OPTIONAL_KEYS = ("more_tables", "is_continued", "looped", "warnings")
# What the JSON may hold for a field of each type. People edit these files, and other programs write them.
JSON_TYPES: dict[object, type | UnionType] = {str: str, str | None: str | None, int: int | float}

Saved = dict[str, Any]  # a record as JSON gives it
Record = TypeVar("Record", "Document", "Page", Block, Table, Cell)


@dataclass(frozen=True, kw_only=True)
class Page:
    """`output` is what the model wrote, untouched. A page that failed has an `error`, no blocks and a size of 0.

    One that `looped` is cut off where its loop begins. `warnings` say what else the blocks may lack.
    """

    number: int
    width: int = 0
    height: int = 0
    dpi: float | None = None
    blocks: tuple[Block, ...] = ()
    output: str = ""
    cut_off: bool = False
    error: str | None = None
    looped: bool = False
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_output(
        cls, output: str, width: int, height: int, *, number: int = 1, dpi: float | None = None, cut_off: bool = False
    ) -> "Page":
        """From the model's text, decoded with its special tokens, for an image of this size."""
        blocks = read_blocks(output, width, height, cut_off)
        return cls(number=number, width=width, height=height, dpi=dpi, blocks=blocks, output=output, cut_off=cut_off)


@dataclass(frozen=True, kw_only=True)
class Document:
    source: str = ""
    pages: tuple[Page, ...]

    def to_markdown(self, options: RenderOptions | None = None) -> str:
        return rendering.to_markdown(map(_content, self.pages), options)

    def to_html(self, options: RenderOptions | None = None) -> str:
        return rendering.to_html(self.source, map(_content, self.pages), options)

    def to_json(self) -> str:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self, dict_factory=_without_unset_keys)}
        return json.dumps(content, ensure_ascii=False, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Document":
        try:
            saved = json.loads(text)
        except ValueError as error:
            raise ValueError(f"The text is not JSON: {error}. Pass a file's content, not its name.") from error
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f'The JSON lacks "format": "{FORMAT}". Pass what `parse` or `Document.to_json` wrote.')
        version = saved.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The document has format version {version!r}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade nemotron-h-vl."
            )
        try:
            pages = tuple(_restore_page(page) for page in saved["pages"])
            return _restore(Document, saved, pages=pages)
        except (LookupError, TypeError) as error:
            raise ValueError(f"The document is damaged ({type(error).__name__}: {error}). Parse it again.") from error


def describe_loss(page: Page) -> str | None:
    """What a reader must be told, where the page's blocks are not all of it."""
    if page.error is not None:
        return f"Page {page.number} failed: {page.error}"
    losses = [f"Page {page.number} {describe_cut(page)}."] if page.cut_off else []
    losses += [f"Page {page.number}: {warning}" for warning in page.warnings]
    return " ".join(losses) or None


def describe_cut(page: Page) -> str:
    return "was cut off where the model began to loop" if page.looped else "was cut off at the length limit"


def _content(page: Page) -> PageContent:
    return PageContent(page.number, page.width, page.height, page.blocks, describe_loss(page))


def _without_unset_keys(items: list[tuple[str, Any]]) -> Saved:
    return {key: value for key, value in items if value or key not in OPTIONAL_KEYS}


def _restore_page(saved: Saved) -> Page:
    blocks = tuple(_restore_block(block) for block in saved["blocks"])
    return _restore(Page, saved, blocks=blocks, warnings=tuple(saved.get("warnings", ())))


def _restore_block(saved: Saved) -> Block:
    table = _restore_table(saved["table"]) if saved["table"] else None
    box = tuple(saved["box"]) if saved["box"] else None
    more_tables = tuple(_restore_table(each) for each in saved.get("more_tables", ()))
    return _restore(Block, saved, box=box, table=table, more_tables=more_tables)


def _restore_table(saved: Saved) -> Table:
    cells = tuple(_restore(Cell, cell) for cell in saved["cells"])
    table = _restore(Table, saved, cells=cells)
    for cell in cells:
        if cell.row not in range(table.rows) or cell.column not in range(table.columns):
            raise IndexError(f"the cell in row {cell.row} and column {cell.column} is outside its table")
    return table


def _restore(kind: type[Record], saved: Saved, **restored_fields: object) -> Record:
    """Unknown keys are ignored, so that a later release can add some within a version."""
    names = [field.name for field in fields(kind) if field.name in saved or field.name not in OPTIONAL_KEYS]
    values = {name: saved[name] for name in names}
    for field in fields(kind):
        if field.type in JSON_TYPES and not isinstance(values[field.name], JSON_TYPES[field.type]):
            raise TypeError(f"{field.name} is {values[field.name]!r:.100}")
    values.update(restored_fields)
    return kind(**values)
