"""The part of the picture that an MP4 or MOV file asks a player to show, which PyAV does not pass on."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

# The fields ahead of the first inner box.
SAMPLE_TABLE_HEADER_BYTES = 8
VISUAL_ENTRY_HEADER_BYTES = 78


class Aperture(NamedTuple):
    width: float
    height: float
    right: float  # how far its centre lies from the picture's
    down: float

    def crop(self, pixels: np.ndarray) -> np.ndarray:
        """An aperture that does not lie within the picture is ignored, as players do."""
        height, width, _ = pixels.shape
        left = int((width - self.width) / 2 + self.right)
        top = int((height - self.height) / 2 + self.down)
        right = left + int(self.width)
        bottom = top + int(self.height)
        if 0 <= left < right <= width and 0 <= top < bottom <= height:
            return pixels[top:bottom, left:right]
        return pixels


class Box(NamedTuple):
    """Where its content lies in the file."""

    start: int
    end: int


def read_aperture(file: IO[bytes], track_id: int) -> Aperture | None:
    whole = Box(0, file.seek(0, os.SEEK_END))
    with suppress(struct.error, ZeroDivisionError):  # a damaged box
        for track in _find(file, whole, b"moov", b"trak"):
            if _track_id(file, track) == track_id:
                return _aperture_of(file, track)
    return None


def _track_id(file: IO[bytes], track: Box) -> int | None:
    for header in _find(file, track, b"tkhd"):
        file.seek(header.start)
        has_long_dates = file.read(1) == b"\1"
        file.seek(header.start + (20 if has_long_dates else 12))
        return int.from_bytes(file.read(4))
    return None


def _aperture_of(file: IO[bytes], track: Box) -> Aperture | None:
    for table in _find(file, track, b"mdia", b"minf", b"stbl", b"stsd"):
        for _, entry in _boxes_in(file, Box(table.start + SAMPLE_TABLE_HEADER_BYTES, table.end)):
            for aperture in _find(file, Box(entry.start + VISUAL_ENTRY_HEADER_BYTES, entry.end), b"clap"):
                file.seek(aperture.start)
                fractions = [struct.unpack(">ii", file.read(8)) for _ in Aperture._fields]
                return Aperture(*(numerator / denominator for numerator, denominator in fractions))
    return None


def _find(file: IO[bytes], parent: Box, *path: bytes) -> Iterator[Box]:
    if not path:
        yield parent
        return
    for kind, box in _boxes_in(file, parent):
        if kind == path[0]:
            yield from _find(file, box, *path[1:])


def _boxes_in(file: IO[bytes], parent: Box) -> Iterator[tuple[bytes, Box]]:
    position = parent.start
    while position + 8 <= parent.end:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:  # the size follows, in 64 bits
            size = int.from_bytes(file.read(8))
        elif size == 0:
            size = parent.end - position
        if size < 8:
            return
        yield kind, Box(file.tell(), min(position + size, parent.end))
        position += size
