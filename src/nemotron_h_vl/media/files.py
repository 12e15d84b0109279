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
from typing import IO, TypeAlias, TypeGuard
from urllib.request import urlopen

from nemotron_h_vl.hf.compat import httpx
from nemotron_h_vl.media.limits import Limits

MAX_SILENCE_SECONDS = 30
URL_SCHEME = re.compile(r"\w\w+://")  # one letter is a Windows drive


class UnreadableFileError(ValueError):
    """Its message names the file."""


class MediaFile:
    """A file that can be opened any number of times. A URL or a stream is read once, to a temporary file.

    The bytes are at `path`, or in `content` if `path` is None.
    """

    def __init__(self, source: "FileSource", limits: Limits) -> None:
        self.path = local_path(source, limits)
        self.content = b""
        self.name = _name_for_errors(source)
        with self.reading("file"):
            self._fetch(source, limits)
            size = len(self.content) if self.path is None else self.path.stat().st_size
            if not size:
                raise OSError("it is empty")

    @classmethod
    def of(cls, source: "FileSource", limits: Limits) -> "MediaFile":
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
            message = str(getattr(error, "strerror", None) or error)
            reason = message.partition("\n")[0] or type(error).__name__
            raise UnreadableFileError(f"Cannot read the {kind} {self.name}: {reason}") from error

    def _fetch(self, source: "FileSource", limits: Limits) -> None:
        if is_stream(source):
            self.path = self._copy(source)
        elif isinstance(source, bytes | bytearray):
            self.content = bytes(source)
        elif is_url(source):
            self.path = self._download(str(source), limits)
        elif self.path is None:  # a data URL
            self.content = urlopen(str(source)).read()
        elif isinstance(source, str) and URL_SCHEME.match(source):
            raise OSError("only http, https and data URLs are read")
        elif self.path.is_dir():
            raise OSError("it is a folder")
        elif self.path.exists() and not self.path.is_file():
            raise OSError("it is not a regular file")

    def _temporary_path(self) -> Path:
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "media")

    def _copy(self, stream: IO[bytes]) -> Path:
        with suppress(AttributeError, OSError):
            stream.seek(0)  # a conversation reads it at every turn
        path = self._temporary_path()
        with path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        return path

    def _download(self, url: str, limits: Limits) -> Path:
        path = self._temporary_path()
        deadline = time.monotonic() + limits.download_timeout
        silence = min(limits.download_timeout, MAX_SILENCE_SECONDS)
        try:
            with httpx.stream("GET", url, timeout=silence, follow_redirects=True) as response, path.open("wb") as file:
                response.raise_for_status()
                size = int(response.headers.get("Content-Length", 0))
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


# A string is a path, a URL or a data URL.
FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | IO[bytes] | MediaFile


def is_file_source(source: object) -> TypeGuard[FileSource]:
    return isinstance(source, str | os.PathLike | bytes | bytearray | MediaFile) or is_stream(source)


def is_stream(source: object) -> TypeGuard[IO[bytes]]:
    return hasattr(source, "read")


def is_url(source: object, schemes: tuple[str, ...] = ("http://", "https://")) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(schemes)


def is_data_url(source: object) -> bool:
    return is_url(source, ("data:",))


def local_path(source: object, limits: Limits) -> Path | None:
    """The path that `source` names, if it is one. Every path and URL passes here before anything touches it."""
    if not isinstance(source, str | os.PathLike) or is_data_url(source):
        return None
    if not limits.allow_paths_and_urls:
        raise ValueError(
            f"{os.fspath(source)[:200]!r} is a path or a URL, and allow_paths_and_urls is False. Send the file "
            "itself, as bytes or a data URL."
        )
    return None if is_url(source) else Path(source)


def _name_for_errors(source: FileSource) -> str:
    if isinstance(source, bytes | bytearray):
        return f"<{len(source):,} bytes>"
    if is_stream(source) or not isinstance(source, str | os.PathLike):
        return repr(getattr(source, "name", "<stream>"))
    if is_data_url(source):
        return repr(os.fspath(source)[:32] + "...")
    return repr(os.fspath(source)[:1000])
