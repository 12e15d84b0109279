"""Decode chosen frames of a video file with PyAV, and no more of it than they need."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from PIL import Image

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.images import check_size
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_packets import (
    NO_TIME,
    Container,
    Frame,
    Stream,
    join_restarts,
    packets_needed,
    read_packets,
)

# Self-contained formats. FFmpeg would also play a text file, or a playlist that names other files and URLs.
CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,ivf,yuv4mpegpipe,h264,hevc"
INTRA_PICTURE = 1


class UnknownFormatError(OSError):
    """FFmpeg cannot open the file at all."""


class Timeline(NamedTuple):
    """When each frame starts, and when the last one ends (0 if unknown), in ticks."""

    ticks: np.ndarray
    end: int
    seconds_per_tick: Fraction


class VideoFile:
    """`times` has each frame's time in seconds from the first, and `duration` runs to the end of the last.

    They come from the packets, so a variable frame rate or a header without a frame count makes no difference.
    """

    def __init__(self, file: MediaFile, limits: Limits) -> None:
        self.file = file
        self.limits = limits
        with self._opened() as (container, stream):
            if stream.codec_context.width:
                check_size(stream.codec_context.width, stream.codec_context.height, limits)
            self.packets = read_packets(container, stream, file)
            self.average_rate = float(stream.average_rate or stream.guessed_rate or 0)
            self.is_timed = _has_presentation_times(container, self.packets)
            timeline = self._presentation_timeline(stream) if self.is_timed else self._decoding_timeline(stream)
            if not len(timeline.ticks) or not timeline.seconds_per_tick:
                raise OSError("it is cut off before its first frame, or has no frame rate")
        self.ticks = timeline.ticks
        end = max(timeline.end, self.ticks[-1] + 1)
        self.times = (self.ticks - self.ticks[0]) * float(timeline.seconds_per_tick)
        self.duration = float(end - self.ticks[0]) * float(timeline.seconds_per_tick)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """(place in `indices`, RGB values) for these frames, one at a time."""
        # A decoded frame is known by its time, or by its number if the packets have no times.
        keys = self.ticks[list(indices)].tolist() if self.is_timed else indices
        pending = {key: place for place, key in enumerate(keys)}
        if self.is_timed:
            yield from self._read_pending(pending, packets_needed(self.packets, list(pending)))
        if pending:  # skipping packets does not reach every frame of every file
            yield from self._read_pending(pending, np.ones(len(self.packets), bool))
        if pending:
            first_missing = indices[min(pending.values())]
            with self.file.reading("video"):
                raise OSError(f"it is damaged at {self.times[first_missing]:.2f} s")

    def _read_pending(self, pending: dict[int, int], needed: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """One pass over the `needed` packets. Each frame that it finds is removed from `pending`."""
        with self._opened() as (container, stream):
            for number, frame in enumerate(self._decode(container, stream, needed)):
                place = pending.pop(frame.pts if self.is_timed else number, None)
                if place is not None:
                    check_size(frame.width, frame.height, self.limits)
                    yield place, _as_played(frame)
                if not pending:
                    return

    def _presentation_timeline(self, stream: Stream) -> Timeline:
        packets = self.packets
        join_restarts(packets)
        # What comes before the first key frame cannot be decoded.
        first_key_time = packets["pts"][packets["is_key"]][0]
        shown = packets[packets["is_shown"] & (packets["pts"] >= first_key_time)]
        end = (shown["pts"] + shown["duration"]).max(initial=0)
        return Timeline(np.unique(shown["pts"]), end, stream.time_base)

    def _decoding_timeline(self, stream: Stream) -> Timeline:
        """By the packets' decoding times if each frame has its own, and otherwise at a constant rate."""
        count = self._count_frames()
        dts = self.packets["dts"]
        if count == len(dts) and NO_TIME not in dts and (np.diff(dts) > 0).all():
            return Timeline(dts, 0, stream.time_base)
        rate = stream.guessed_rate or stream.average_rate
        return Timeline(np.arange(count), 0, 1 / rate if rate else Fraction(0))

    def _count_frames(self) -> int:
        with self._opened() as (container, stream):
            return sum(1 for _ in container.decode(stream))

    @contextmanager
    def _opened(self) -> Iterator[tuple[Container, Stream]]:
        with self.file.reading("video"), self.file.open() as source:
            try:
                av = importlib.import_module("av")
            except ImportError:
                raise OSError("video files need PyAV: pip install av") from None
            options = {"format_whitelist": CONTAINERS}
            try:
                container = av.open(source, container_options=options, metadata_errors="replace")
            except (av.FFmpegError, OSError) as error:
                raise UnknownFormatError("it is cut off, or not a video in a known format") from error
            with container:
                yield container, _video_stream(container)

    def _decode(self, container: Container, stream: Stream, needed: np.ndarray) -> Iterator[Frame]:
        """Feed the decoder only the needed packets. Seeking would be inexact in several containers."""
        stream.thread_type = "AUTO"
        decoder = stream.codec_context
        restart = None  # after a gap, the time of the key frame that has to come out first
        packets = (packet for packet in container.demux(stream) if packet.size)
        for index, packet in enumerate(packets):
            if not needed[index]:
                continue
            if self.is_timed:
                packet.pts = int(self.packets["pts"][index])
            follows_gap = index > 0 and not needed[index - 1]
            if follows_gap:
                decoder.flush_buffers()
                restart = packet.pts
            frames = decoder.decode(packet)
            ends_run = index + 1 == len(needed) or not needed[index + 1]
            if ends_run:
                frames += decoder.decode(None)  # those that it was holding back
            for frame in frames:
                if restart is not None and frame.pts >= restart:
                    if frame.pts != restart or frame.pict_type != INTRA_PICTURE:
                        return  # with intra refresh, a "key frame" is no whole picture
                    restart = None
                yield frame


def _video_stream(container: Container) -> Stream:
    # The cover of an audio file is a video stream too.
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        raise OSError("it has no video track that FFmpeg decodes")
    return streams[0]


def _has_presentation_times(container: Container, packets: np.ndarray) -> bool:
    """Whether each packet says when it is shown. FFmpeg guesses that for AVI, and guesses wrongly."""
    return container.format.name != "avi" and NO_TIME not in packets["pts"] and bool(packets["is_key"].any())


def _as_played(frame: Frame) -> np.ndarray:
    """RGB, on white where it is transparent, and turned and mirrored as its display matrix says."""
    has_alpha = any(component.is_alpha for component in frame.format.components)
    if has_alpha or frame.format.has_palette:
        image = Image.fromarray(frame.to_ndarray(format="rgba"))
        pixels = np.asarray(as_shown(image))
    else:
        pixels = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    return _turn(pixels, np.frombuffer(matrix, np.int32).reshape(3, 3))


def _turn(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The display matrix shows a stored pixel (x, y) at (a x + c y, b x + d y)."""
    (a, b), (c, d) = matrix[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        horizontal = c
        vertical = b
    else:
        horizontal = a
        vertical = d
    if vertical < 0:
        pixels = pixels[::-1]
    if horizontal < 0:
        pixels = pixels[:, ::-1]
    return pixels
