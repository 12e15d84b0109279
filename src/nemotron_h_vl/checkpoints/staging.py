"""Write a file or a folder whole, or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SHORT_NAME = 50  # characters that leave room for a suffix within a name's 255 bytes
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


def check_destination(destination: Path, overwrite: bool, *inputs: Path) -> None:
    if any(source.resolve().is_relative_to(destination.resolve()) for source in inputs):
        raise ValueError(f"Writing {destination} would replace the input. Choose another place.")
    if not overwrite and is_taken(destination):
        raise already_there(destination)


def already_there(destination: Path) -> FileExistsError:
    return FileExistsError(f"{destination} exists. Choose another place, or pass overwrite=True to replace it.")


def is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def explaining_disk(destination: Path) -> Iterator[None]:
    """The system's errors name a temporary file, or none. safetensors and tokenizers raise classes of their own."""
    try:
        yield
    except Exception as error:
        code = getattr(error, "errno", None)
        if code in NO_SPACE or any(f"(os error {number})" in str(error) for number in NO_SPACE):
            raise OSError(
                f"The disk is full, so {destination} was not written. Free some space, or write elsewhere."
            ) from error
        if code == errno.EROFS:
            raise OSError(f"{destination} cannot be written ({os.strerror(code)}). Choose another place.") from error
        raise


@contextmanager
def staged(destination: Path, overwrite: bool) -> Iterator[Path]:
    """A path beside the destination, so on the same disk. If the block succeeds, it is renamed into place."""
    destination = destination.resolve()
    prefix = f".{destination.name[:SHORT_NAME]}."
    with explaining_disk(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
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
