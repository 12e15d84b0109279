"""Decode chosen frames of a video file with PyAV, and no more of it than they need."""

import importlib
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.images import check_size
from nemotron_h_vl.media.limits import Limits

# Self-contained formats. FFmpeg would also play a text file, or a playlist that names other files and URLs.
CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,ivf,yuv4mpegpipe,h264,hevc"
STATE_THEIR_DURATION = ("mov", "matroska", "avi")  # for the others, FFmpeg estimates it
DURATION_SLACK_SECONDS = 0.25
GIF_END = b"\0;"
PACKET = np.dtype([("pts", "i8"), ("dts", "i8"), ("duration", "i8"), ("is_key", "?"), ("is_shown", "?")])
INTRA_PICTURE = 1
NO_TIME = np.iinfo(np.int64).min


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
            self.packets = packets = _read_packets(container, stream, file)
            tick, rate = stream.time_base, stream.guessed_rate or stream.average_rate
            self.average_rate = float(stream.average_rate or rate or 0)
            # Whether each packet says when it is shown. FFmpeg guesses that for AVI, and guesses wrongly.
            self.is_timed = container.format.name != "avi" and NO_TIME not in packets["pts"] and packets["is_key"].any()
            if self.is_timed:
                _join_restarts(packets)
                # What comes before the first key frame cannot be decoded.
                shown = packets[packets["is_shown"] & (packets["pts"] >= packets["pts"][packets["is_key"]][0])]
                self.ticks, end = np.unique(shown["pts"]), (shown["pts"] + shown["duration"]).max(initial=0)
            else:
                count, end = self._count_frames(), 0
                self.ticks = packets["dts"]
                if count != len(packets) or NO_TIME in self.ticks or (np.diff(self.ticks) <= 0).any():
                    self.ticks, tick = np.arange(count), rate and 1 / rate
            if not len(self.ticks) or not tick:
                raise OSError("it is cut off before its first frame, or has no frame rate")
        self.times = (self.ticks - self.ticks[0]) * float(tick)
        self.duration = float(max(end, self.ticks[-1] + 1) - self.ticks[0]) * float(tick)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """(place in `indices`, RGB values) for these frames, one at a time."""
        places = {int(self.ticks[index]) if self.is_timed else index: place for place, index in enumerate(indices)}
        # Frames that skipping fails to reach get a straight run.
        for skips in (True, False) if self.is_timed else (False,):
            needed = self._packets_for(list(places)) if skips else np.ones(len(self.packets), bool)
            with self._opened() as (container, stream):
                for number, frame in enumerate(self._decode(container, stream, needed)):
                    if (place := places.pop(frame.pts if self.is_timed else number, None)) is not None:
                        check_size(frame.width, frame.height, self.limits)
                        yield place, _as_played(frame)
                    if not places:
                        return
        with self.file.reading("video"):
            raise OSError(f"it is damaged at {self.times[indices[min(places.values())]]:.2f} s")

    def _count_frames(self) -> int:
        with self._opened() as (container, stream):
            return sum(1 for _ in container.decode(stream))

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

    def _packets_for(self, ticks: list[int]) -> np.ndarray:
        """For each packet, whether it lies between one of these frames and the key frame before it."""
        pts, keys = self.packets["pts"], np.flatnonzero(self.packets["is_key"])
        needed = np.zeros(len(pts), bool)
        for index in np.flatnonzero(np.isin(pts, ticks)).tolist():
            # A frame that is shown before the last key frame refers to the frames before that one.
            needed[keys[(keys <= index) & (pts[keys] <= pts[index])].max(initial=0) : index + 1] = True
        return needed

    def _decode(self, container: Any, stream: Any, needed: np.ndarray) -> Iterator[Any]:
        """Feed the decoder only the needed packets. Seeking would be inexact in several containers."""
        stream.thread_type, decoder = "AUTO", stream.codec_context
        restart = None  # after a gap, the time of the key frame that has to come out first
        for index, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
            if not needed[index]:
                continue
            if self.is_timed:
                packet.pts = int(self.packets["pts"][index])
            if index and not needed[index - 1]:
                decoder.flush_buffers()
                restart = packet.pts
            ends_run = not needed[index + 1 : index + 2].any()
            for frame in decoder.decode(packet) + (decoder.decode(None) if ends_run else []):
                if restart is not None and frame.pts >= restart:
                    if (frame.pts, frame.pict_type) != (restart, INTRA_PICTURE):
                        return  # with intra refresh, a "key frame" is no whole picture
                    restart = None
                yield frame


def _read_packets(container: Any, stream: Any, file: MediaFile) -> np.ndarray:
    """The video's packets, without their data. Most demuxers take a file that is cut off without a word."""
    rows, reached, is_whole = array("q"), 0.0, True  # a list of tuples would take 20 MB for an hour
    for packet in (packet for packet in container.demux() if packet.size):
        pts, dts, duration = packet.pts, packet.dts, packet.duration or 0
        reached = max(reached, ((pts or dts or 0) + duration) * float(packet.time_base))
        if packet.stream_index == stream.index:
            times = (NO_TIME if time is None else time for time in (pts, dts))
            rows.extend((*times, duration, packet.is_keyframe, not packet.is_discard))
            is_whole = not packet.is_corrupt
    packets = np.frombuffer(rows, [(name, "i8") for name in PACKET.names or ()]).astype(PACKET)

    if container.format.name.startswith(STATE_THEIR_DURATION) and len(packets) != stream.frames:
        # A screen recording may hold its last frame as long as any other, and not say so.
        gaps = np.diff(np.sort(packets["pts"][packets["pts"] != NO_TIME])) * float(stream.time_base)
        if reached + gaps.max(initial=0) + DURATION_SLACK_SECONDS < (container.duration or 0) / 1e6:
            raise OSError(f"it is cut off at {reached:.2f} s")
    if not (_gif_is_whole(file) if container.format.name == "gif" else is_whole):
        raise OSError(f"it is cut off at {reached:.2f} s")
    return packets


def _join_restarts(packets: np.ndarray) -> None:
    """In recordings that were joined end to end, the clock goes back at a key frame. Make it run on instead."""
    pts = packets["pts"]
    for index in np.flatnonzero(packets["is_key"][1:] & (pts[1:] < pts[:-1])) + 1:
        pts[index:] += (pts[:index] + packets["duration"][:index].clip(min=1)).max() - pts[index]


def _gif_is_whole(file: MediaFile) -> bool:
    """Real GIFs may lack their trailer or have bytes after it. Then the last frame has to decode."""
    with file.open() as source, suppress(OSError, EOFError, IndexError, struct.error):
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
