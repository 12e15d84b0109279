"""What an unfinished `parse` has done, kept on disk so that the next run can go on from there."""

import hashlib
import json
import shutil
from pathlib import Path

from nemotron_h_vl.checkpoints.staging import staged
from nemotron_h_vl.documents import Document, Page


class Progress:
    """`identity` is whatever decides a page's content. Pages that were saved under another are not seen."""

    def __init__(self, folder: Path, identity: object) -> None:
        self.root = folder
        self.folder = folder / _digest(identity)

    def load(self, number: int) -> Page | None:
        try:
            document = Document.from_json(self._page_path(number).read_bytes())
        except (OSError, ValueError):  # a power cut can leave a file empty
            return None
        return document.pages[0]

    def save(self, page: Page) -> None:
        with staged(self._page_path(page.number), overwrite=True) as path:
            write_text(path, Document(pages=(page,)).to_json())

    def note_output(self, path: Path, numbers: list[int]) -> None:
        self._receipt(path, numbers).touch()

    def wrote(self, path: Path, numbers: list[int]) -> bool:
        """Whether this is an earlier run's output for the same pages, and nobody has changed it since."""
        return self.folder.exists() and path.exists() and self._receipt(path, numbers).exists()

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _page_path(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def _receipt(self, output: Path, numbers: list[int]) -> Path:
        """An empty file, whose name depends on the pages and on all that the output holds."""
        hashes = {}
        for path in sorted([output, *output.rglob("*")]):
            if path.is_file():
                name = str(path.relative_to(output))
                hashes[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        return self.folder / f"wrote-{_digest([numbers, hashes])}"


def write_text(path: Path, text: str) -> None:
    """A file's name, or a server's answer, can hold code points that UTF-8 cannot."""
    path.write_bytes(text.encode(errors="backslashreplace"))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
