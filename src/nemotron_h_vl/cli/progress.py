"""What an unfinished `parse` has done, kept on disk so that the next run can go on from there."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from nemotron_h_vl.checkpoints.staging import staged
from nemotron_h_vl.documents import Document, Page


class Progress:
    """`identity` is whatever decides a page's content. Pages that were saved under another are not seen."""

    def __init__(self, folder: Path, identity: object) -> None:
        self.root, self.folder = folder, folder / _digest(identity)

    def load(self, number: int) -> Page | None:
        with suppress(OSError, ValueError):  # a power cut can leave a file empty
            return Document.from_json((self.folder / f"{number}.json").read_bytes()).pages[0]
        return None

    def save(self, page: Page) -> None:
        with staged(self.folder / f"{page.number}.json", overwrite=True) as path:
            write_text(path, Document(pages=(page,)).to_json())

    def note_output(self, path: Path, numbers: list[int]) -> None:
        self._receipt(path, numbers).touch()

    def wrote(self, path: Path, numbers: list[int]) -> bool:
        """Whether this is an earlier run's output for the same pages, and nobody has changed it since."""
        return self.folder.exists() and path.exists() and self._receipt(path, numbers).exists()

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _receipt(self, path: Path, numbers: list[int]) -> Path:
        files = sorted(filter(Path.is_file, [path, *path.rglob("*")]))
        content = {str(file.relative_to(path)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        return self.folder / f"wrote-{_digest([numbers, content])}"


def write_text(path: Path, text: str) -> None:
    """A file's name, or a server's answer, can hold code points that UTF-8 cannot."""
    path.write_bytes(text.encode(errors="backslashreplace"))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
