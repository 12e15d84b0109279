"""What `parse` keeps beside its outputs: each page that the model has read, and a receipt for each output."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from nemotron_h_vl.checkpoints.staging import staged
from nemotron_h_vl.documents import Document, Page
from nemotron_h_vl.documents.document import describe_loss
from nemotron_h_vl.documents.page_queue import has_failed
from nemotron_h_vl.media.files import is_url

STORE_NAME = ".nemotron-h-vl"
FILE_MANAGERS_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # left by a look into a folder, which is no edit


class SavedPages:
    """Of one file's content, as one model read it. The file's name and place do not matter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, number: int, second_pass: bool = False) -> Page | None:
        try:
            document = Document.from_json(self._path(number, second_pass).read_bytes())
        except (OSError, ValueError):  # a power cut can leave a file empty
            return None
        return document.pages[0]

    def save(self, page: Page, second_pass: bool) -> None:
        if has_failed(page):
            _replace(self._failure_mark(page.number), describe_loss(page) or "")
        else:
            _replace(self._path(page.number, second_pass), Document(pages=(page,)).to_json())

    def forget(self, number: int) -> None:
        for second_pass in (True, False):
            self._path(number, second_pass).unlink(missing_ok=True)

    def has_failed(self, number: int) -> bool:
        return self._failure_mark(number).exists()

    def _path(self, number: int, second_pass: bool) -> Path:
        return self.folder / (f"{number}.second-pass.json" if second_pass else f"{number}.json")

    def _failure_mark(self, number: int) -> Path:
        return self.folder / f"{number}.failed"


@dataclass(frozen=True)
class Recipe:
    """What an output is made from. The last three are digests."""

    origin: str  # from `Store.origin_of`
    numbers: list[int]
    input: str
    reader: str | None  # the model and its settings; None for a saved document
    style: str  # options that can change without the pages being read again


@dataclass(frozen=True)
class Receipt:
    recipe: Recipe
    content: str  # from `digest_of_output`
    is_complete: bool
    pages_with_warnings: list[int]


class Store:
    def __init__(self, output: Path) -> None:
        self._output = output
        self._root = output / STORE_NAME

    def pages(self, recipe: Recipe) -> SavedPages:
        return SavedPages(self._root / "pages" / digest([recipe.input, recipe.reader]))

    def origin_of(self, source: str) -> str:
        """Relative, so that a collection can be moved together with its outputs."""
        if not source or is_url(source):
            return source
        path = Path(source).resolve()
        output = self._output.resolve()
        return os.path.relpath(path, output) if path.anchor == output.anchor else str(path)

    def receipts(self, output: Path) -> list[Receipt]:
        """The latest first."""
        try:
            saved = json.loads(self._receipts_path(output).read_bytes())
            return [Receipt(**each | {"recipe": Recipe(**each["recipe"])}) for each in saved]
        except (OSError, LookupError, TypeError, ValueError):
            return []

    def receipt_for_content(self, output: Path) -> Receipt | None:
        """None if the output has been edited, or was never written here."""
        receipts = self.receipts(output)
        if not receipts or not output.exists():
            return None
        content = digest_of_output(output)
        return next((receipt for receipt in receipts if receipt.content == content), None)

    def add_receipt(self, output: Path, receipt: Receipt) -> None:
        """Ahead of replacing the output. The receipt of what is there stays, in case the run is killed in between."""
        kept = [asdict(each) for each in (receipt, self.receipt_for_content(output)) if each]
        _replace(self._receipts_path(output), json.dumps(kept))

    def recall_server(self, address: object) -> object:
        """What the server said about its model when it last answered, or None."""
        try:
            return json.loads(self._server_path(address).read_bytes())
        except (OSError, ValueError):
            return None

    def note_server(self, address: object, identity: object) -> None:
        if identity != self.recall_server(address):
            _replace(self._server_path(address), json.dumps(identity))

    def _receipts_path(self, output: Path) -> Path:
        return self._root / "outputs" / f"{digest(output.relative_to(self._output).parts)}.json"

    def _server_path(self, address: object) -> Path:
        return self._root / "servers" / f"{digest(address)}.json"


def write_text(path: Path, text: str) -> None:
    """A file's name, or a server's answer, can hold code points that UTF-8 cannot."""
    path.write_bytes(text.encode(errors="backslashreplace"))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def digest_of_output(output: Path) -> str:
    """Of a file, or of all that a folder holds."""
    hashes = {}
    for path in sorted([output, *output.rglob("*")]):
        if path.is_file() and path.name not in FILE_MANAGERS_FILES:
            hashes[path.relative_to(output).as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digest(hashes)


def _replace(path: Path, text: str) -> None:
    with staged(path, overwrite=True) as new:
        write_text(new, text)
