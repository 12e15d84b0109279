"""Write a file or a folder whole, or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SHORT_NAME = 50  # characters that leave room for a suffix within a name's 255 bytes


def check_destination(destination: Path, overwrite: bool, *inputs: Path) -> None:
    if any(source.resolve().is_relative_to(destination.resolve()) for source in inputs):
        raise ValueError(f"Writing {destination} would replace the input. Choose another place.")
    if not overwrite and is_taken(destination):
        raise FileExistsError(f"{destination} exists. Choose another place, or pass --overwrite to replace it.")


def is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def staged(destination: Path, overwrite: bool) -> Iterator[Path]:
    """A path beside the destination, so on the same disk. If the block succeeds, it is renamed into place."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name[:SHORT_NAME]}."
    with tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent) as scratch:
        new = Path(scratch, "new")
        old = Path(scratch, "old")
        yield new
        check_destination(destination, overwrite)  # something may have appeared there meanwhile
        try:
            if destination.is_dir():  # a rename replaces a file, but not a folder
                destination.rename(old)
            new.replace(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)
