"""Decode chosen frames of a video file with PyAV, and no more of it than they need."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image

from .image_io import check_size
from .media_files import MediaFile
from .media_limits import Limits
from .video_io import as_shown

# Self-contained formats. FFmpeg would also play a text file, or a playlist that names other files and URLs.
CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,ivf,yuv4mpegpipe,h264,hevc"
STATE_THEIR_DURATION = ("mov", "matroska", "avi")  # for the others, FFmpeg estimates it
DURATION_SLACK_SECONDS = 0.25
GIF_END = b"\0;"
PACKET = np.dtype([("pts", np.int64), ("has_pts", bool), ("is_key", bool), ("is_shown", bool)])


class UnknownFormatError(OSError):
    """FFmpeg cannot open the file at all."""


class VideoFile:
    """`times` has each frame's time in seconds from the first, and `duration` runs to the end of the last.

    They come from the packets, so a variable frame rate or a header without a frame count makes no difference.
    """

    def __init__(self, file: MediaFile, limits: Limits) -> None:
        self.file, self.limits = file, limits
        with self._opened() as (container, stream):
            if stream.codec_context.width:
                check_size(stream.codec_context.width, stream.codec_context.height, limits)
            self._end = 0
            self.packets = packets = np.fromiter(self._scan(container, stream), PACKET)
            tick, rate = stream.time_base, float(stream.guessed_rate or stream.average_rate or 0)
            self.is_timed = bool(packets["has_pts"].all() and packets["is_key"].any())
        with self._opened() as (container, stream):
            if self.is_timed:
                # What comes before the first key frame cannot be decoded.
                shown = packets["is_shown"] & (packets["pts"] >= packets["pts"][packets["is_key"]][0])
                self.ticks = np.unique(packets["pts"][shown])
            else:  # as in AVI and raw streams, whose rate is constant
                self.ticks = np.arange(sum(1 for _ in container.decode(stream)))
            if not len(self.ticks) or not (self.is_timed or rate):
                raise OSError("it has no frames, or no times for them")
        seconds = float(tick) if self.is_timed else 1 / rate
        self.times = (self.ticks - self.ticks[0]) * seconds
        self.duration = float((max(self._end if self.is_timed else 0, self.ticks[-1] + 1) - self.ticks[0]) * seconds)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """(place in `indices`, RGB values) for these frames, one at a time."""
        places = {int(self.ticks[index]): place for place, index in enumerate(indices)}
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            frames = self._decode(container, stream, list(places)) if self.is_timed else container.decode(stream)
            for number, frame in enumerate(frames):
                if (place := places.pop(frame.pts if self.is_timed else number, None)) is not None:
                    check_size(frame.width, frame.height, self.limits)
                    yield place, _as_played(frame)
                if not places:
                    return
            raise OSError(f"it is damaged at {self.times[indices[min(places.values())]]:.2f} s")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with self.file.reading("video"), self.file.open() as source:
            try:
                av = importlib.import_module("av")
            except ImportError:
                raise OSError("video files need PyAV: pip install av") from None
            try:
                container = av.open(
                    source, container_options={"format_whitelist": CONTAINERS}, metadata_errors="replace"
                )
            except (av.FFmpegError, OSError) as error:
                raise UnknownFormatError("it is cut off, or not a video in a known format") from error
            with container:
                # The cover of an audio file is a video stream too.
                streams = [
                    each for each in container.streams.video if not each.disposition & each.disposition.attached_pic
                ]
                if not streams or streams[0].codec_context is None:
                    raise OSError("it has no video track that FFmpeg decodes")
                yield container, streams[0]

    def _scan(self, container: Any, stream: Any) -> Iterator[tuple[int, bool, bool, bool]]:
        """The video's packets, without decoding them. Most demuxers take a file that is cut off without a word."""
        reached, longest_frame, count, is_whole = 0.0, 0.0, 0, True
        for packet in container.demux():
            if not packet.size:
                continue
            end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            reached = max(reached, end * float(packet.time_base))
            if packet.stream_index == stream.index:
                longest_frame = max(longest_frame, (end - self._end) * float(packet.time_base) if count else 0)
                self._end, count, is_whole = max(self._end, end), count + 1, not packet.is_corrupt
                yield packet.pts or 0, packet.pts is not None, packet.is_keyframe, not packet.is_discard
        if container.format.name == "gif":
            is_whole = _gif_is_whole(self.file)
        # A screen recording may hold its last frame for long, and not say so.
        promised = (container.duration or 0) / 1e6 if container.format.name.startswith(STATE_THEIR_DURATION) else 0
        if count != stream.frames and reached < promised - longest_frame - DURATION_SLACK_SECONDS:
            raise OSError(f"it is cut off at {reached:.2f} of {promised:.2f} s")
        if not is_whole:
            raise OSError(f"it is cut off at {reached:.2f} s")

    def _decode(self, container: Any, stream: Any, ticks: list[int]) -> Iterator[Any]:
        """Feed the decoder from the key frame before each wanted frame up to that frame. This needs no seeking."""
        pts, keys = self.packets["pts"], np.flatnonzero(self.packets["is_key"])
        needed = np.zeros(len(pts) + 1, bool)
        for index in np.flatnonzero(np.isin(pts, ticks)).tolist():
            # A frame that is shown before the last key frame refers to the frames before that one.
            needed[keys[(keys <= index) & (pts[keys] <= pts[index])].max(initial=0) : index + 1] = True
        decoder = stream.codec_context
        for index, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
            if needed[index]:
                yield from decoder.decode(packet)
                if not needed[index + 1]:
                    yield from decoder.decode(None)
                    decoder.flush_buffers()


def _gif_is_whole(file: MediaFile) -> bool:
    """Real GIFs may lack their trailer or have bytes after it. Then the last frame has to decode."""
    with file.open() as source, suppress(OSError, EOFError, IndexError):
        source.seek(-len(GIF_END), os.SEEK_END)
        if source.read() != GIF_END:
            gif: Any = Image.open(source, formats=["GIF"])
            gif.seek(gif.n_frames - 1)
            gif.load()
        return True
    return False


def _as_played(frame: Any) -> np.ndarray:
    """RGB, on white where it is transparent, and turned and mirrored as its display matrix says."""
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        pixels = np.asarray(as_shown(Image.fromarray(frame.to_ndarray(format="rgba"))))
    else:
        pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
