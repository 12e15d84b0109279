"""One kind of handle for an encoded file, whether it came as a path, a URL, a data URL, bytes or a stream."""

import hashlib
import io
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from nemotron_h_vl.hf.compat import httpx
from nemotron_h_vl.media.limits import Limits

MAX_SILENCE_SECONDS = 30


class UnreadableFileError(ValueError):
    """Its message names the file."""


def is_file_source(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | MediaFile) or hasattr(source, "read")


def is_url(source: object, schemes: tuple[str, ...] = ("http://", "https://")) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(schemes)


def local_path(source: object, limits: Limits) -> Path | None:
    """The path that `source` names, if it is one. Every path and URL passes here before anything touches it."""
    if not isinstance(source, str | os.PathLike) or is_url(source, ("data:",)):
        return None
    if not limits.allow_paths_and_urls:
        raise ValueError(
            f"{os.fspath(source)[:200]!r} is a path or a URL, and allow_paths_and_urls is False. Send the file "
            "itself, as bytes or a data URL."
        )
    return None if is_url(source) else Path(source)


class MediaFile:
    """A file that can be opened any number of times. A URL or a stream is read once, to a temporary file."""

    def __init__(self, source: Any, limits: Limits) -> None:
        self.path, self.content = local_path(source, limits), b""
        if hasattr(source, "read"):
            self.name = repr(getattr(source, "name", "<stream>"))
        elif isinstance(source, bytes | bytearray):
            self.name = f"<{len(source):,} bytes>"
        else:
            self.name = repr(source[:32] + "..." if is_url(source, ("data:",)) else os.fspath(source)[:1000])
        with self.reading("file"):
            if hasattr(source, "read"):
                with suppress(AttributeError, OSError):
                    source.seek(0)  # a conversation reads it at every turn
                self.path = self._temporary_path()
                with self.path.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            elif isinstance(source, bytes | bytearray):
                self.content = bytes(source)
            elif is_url(source):
                self.path = self._download(source, limits)
            elif self.path is None:
                self.content = urlopen(source).read()
            elif isinstance(source, str) and re.match(r"\w\w+://", source):
                raise OSError("only http, https and data URLs are read")
            elif self.path.exists() and not self.path.is_file():
                raise OSError("it is a folder" if self.path.is_dir() else "it is not a regular file")
            if not (len(self.content) if self.path is None else self.path.stat().st_size):
                raise OSError("it is empty")

    @classmethod
    def of(cls, source: Any, limits: Limits) -> "MediaFile":
        return source if isinstance(source, cls) else cls(source, limits)

    def open(self) -> io.BytesIO | io.BufferedReader:
        return io.BytesIO(self.content) if self.path is None else self.path.open("rb")

    def digest(self) -> bytes:
        with self.open() as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    @contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """Give the file's name to whatever goes wrong. Decoders raise many kinds of error on a damaged file."""
        try:
            yield
        except (UnreadableFileError, MemoryError):
            raise
        except Exception as error:
            reason = str(getattr(error, "strerror", None) or error).partition("\n")[0] or type(error).__name__
            raise UnreadableFileError(f"Cannot read the {kind} {self.name}: {reason}") from error

    def _temporary_path(self) -> Path:
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "media")

    def _download(self, url: str, limits: Limits) -> Path:
        path, deadline = self._temporary_path(), time.monotonic() + limits.download_timeout
        silence = min(limits.download_timeout, MAX_SILENCE_SECONDS)
        try:
            with httpx.stream("GET", url, timeout=silence, follow_redirects=True) as response, path.open("wb") as file:
                size = int(response.raise_for_status().headers.get("Content-Length", 0))
                limits.enforce("max_download_bytes", size, f"it has {size:,} bytes")
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    limits.enforce("max_download_bytes", file.tell(), f"it has at least {file.tell():,} bytes")
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it timed out after {limits.download_timeout:g} s. Raise download_timeout.")
        except httpx.TimeoutException as error:
            advice = " Raise download_timeout." if silence < MAX_SILENCE_SECONDS else ""
            raise TimeoutError(f"it timed out: the server sent nothing for {silence:g} s.{advice}") from error
        return path
