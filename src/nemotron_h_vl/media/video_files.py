"""Decode chosen frames of a video file with PyAV, and no more of it than they need."""

import warnings
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from nemotron_h_vl.media.clean_aperture import Aperture, read_aperture
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.images import check_size
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_decoder import Decoder, open_video
from nemotron_h_vl.media.video_packets import (
    NO_TIME,
    Container,
    Frame,
    Stream,
    join_recordings,
    packets_needed,
    read_packets,
)
from nemotron_h_vl.media.video_viewing import FrameViewer

INTRA_PICTURE = 1
# Encoders start the sound a little ahead of the picture, which is no delay that anybody meant.
SHORTEST_DELAY_SECONDS = 0.25


class Timeline(NamedTuple):
    """When each frame starts, and when the last one ends (0 if unknown), in ticks."""

    ticks: np.ndarray
    end: int
    seconds_per_tick: Fraction


class VideoFile:
    """`times` has each frame's time in seconds from the first, and `duration` runs to the end of the last.

    They come from the packets, so a variable frame rate or a header without a frame count makes no difference.
    `start` is when a player shows the first frame. `corrects` is as for `FrameViewer`, and adds WebM's transparency.
    """

    def __init__(self, file: MediaFile, limits: Limits, corrects: bool = True) -> None:
        self.file = file
        self.limits = limits
        self.corrects = corrects
        self.is_damaged = False  # as far as it has been decoded
        self._decoded: set[int] = set()  # the keys of the frames that the last pass met
        with open_video(file) as (container, stream):
            if stream.codec_context.width:
                check_size(stream.codec_context.width, stream.codec_context.height, limits)
            self.packets = read_packets(container, stream, file)
            self.average_rate = float(stream.average_rate or stream.guessed_rate or 0)
            self.aperture = _aperture(container, stream, file)
            self.is_timed = _has_presentation_times(container, self.packets)
            if self.is_timed:
                join_recordings(container, stream, self.packets)
            timeline = self._presentation_timeline(stream) if self.is_timed else self._decoding_timeline(stream)
            if not len(timeline.ticks) or not timeline.seconds_per_tick:
                raise OSError("it is cut off before its first frame, or has no frame rate")
            self.start = _delay(container, timeline) if self.is_timed else 0.0
        self.ticks = timeline.ticks
        end = max(timeline.end, self.ticks[-1] + 1)
        self.times = (self.ticks - self.ticks[0]) * float(timeline.seconds_per_tick)
        self.duration = float(end - self.ticks[0]) * float(timeline.seconds_per_tick)

    def read(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """(place in `indices`, RGB values) for these frames, one at a time. Those lost to damage are left out."""
        pending = {key: place for place, key in enumerate(self._keys()[list(indices)].tolist())}
        if self.is_timed:
            yield from self._read_pending(pending, packets_needed(self.packets, list(pending)))
        every_packet = np.ones(len(self.packets), bool)
        if pending and not self.is_damaged:  # skipping packets does not reach every frame of every file
            yield from self._read_pending(pending, every_packet)
        if pending:
            self._note_damage()  # from now on, the decoder takes one frame at a time
            yield from self._read_pending(pending, every_packet)

    def nearest_decodable(self, indices: Sequence[int]) -> list[int]:
        """After a `read` that left frames out: the indices, with a neighbour for each of those, and none twice."""
        decodable = np.flatnonzero(np.isin(self._keys(), list(self._decoded)))
        if not len(decodable):
            with self.file.reading("video"):
                raise OSError("it is damaged, and none of its frames can be decoded")
        times = self.times[decodable]
        return sorted({int(decodable[np.abs(times - self.times[index]).argmin()]) for index in indices})

    def _keys(self) -> np.ndarray:
        """A decoded frame is known by its time, or by its number if the packets have no times."""
        return self.ticks if self.is_timed else np.arange(len(self.ticks))

    def _read_pending(self, pending: dict[int, int], needed: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """One pass over the `needed` packets. Each frame that it finds is removed from `pending`."""
        self._decoded = set()
        with open_video(self.file) as (container, stream):
            viewer = FrameViewer(self.aperture, self.corrects)
            for number, frame in enumerate(self._decode(container, stream, needed)):
                key = frame.pts if self.is_timed else number
                self._decoded.add(key)
                place = pending.pop(key, None)
                if place is not None:
                    check_size(frame.width, frame.height, self.limits)
                    if frame.is_corrupt:
                        self._note_damage()
                    yield place, viewer.show(frame)
                if not pending:
                    return

    def _note_damage(self) -> None:
        if not self.is_damaged:
            self.is_damaged = True
            warnings.warn(
                f"The video {self.file.name} is damaged. Frames that cannot be decoded are skipped, and the frames "
                "after them may show errors.",
                stacklevel=1,
            )

    def _presentation_timeline(self, stream: Stream) -> Timeline:
        packets = self.packets
        # What comes before the first key frame cannot be decoded.
        first_key_time = packets["pts"][packets["is_key"]][0]
        shown = packets[packets["is_shown"] & (packets["pts"] >= first_key_time)]
        end = (shown["pts"] + shown["duration"]).max(initial=0)
        return Timeline(np.unique(shown["pts"]), end, stream.time_base)

    def _decoding_timeline(self, stream: Stream) -> Timeline:
        """By the packets' decoding times if each frame has its own, and otherwise at a constant rate."""
        sources = self._packets_of_frames()
        if self.is_damaged:
            sources = self._packets_of_frames()  # again, since the first pass may have lost sound frames too
        places = np.arange(len(sources))
        is_one_each = len(sources) == len(self.packets)
        if self.is_damaged and None not in sources and len(set(sources)) == len(sources):
            places = np.sort(np.array(sources, np.int64))  # a lost frame leaves a gap
            is_one_each = True

        dts = self.packets["dts"]
        if is_one_each and NO_TIME not in dts and (np.diff(dts) > 0).all():
            return Timeline(dts[places], 0, stream.time_base)
        rate = stream.guessed_rate or stream.average_rate
        return Timeline(places, 0, 1 / rate if rate else Fraction(0))

    def _packets_of_frames(self) -> list[int | None]:
        """For each frame of a file without times, the number of the packet that it comes from."""
        with open_video(self.file) as (container, stream):
            return [frame.pts for frame in self._decode(container, stream, np.ones(len(self.packets), bool))]

    def _decode(self, container: Container, stream: Stream, needed: np.ndarray) -> Iterator[Frame]:
        """Feed the decoder only the needed packets. Seeking would be inexact in several containers."""
        decoder = Decoder(stream, several_at_once=not self.is_damaged, with_alpha=self.corrects)
        restart = None  # after a gap, the time of the key frame that has to come out first
        packets = (packet for packet in container.demux(stream) if packet.size)
        for index, packet in enumerate(packets):
            if not needed[index]:
                continue
            packet.pts = int(self.packets["pts"][index]) if self.is_timed else index
            follows_gap = index > 0 and not needed[index - 1]
            if follows_gap:
                decoder.restart()
                restart = packet.pts
            frames = decoder.decode(packet)
            ends_run = index + 1 == len(needed) or not needed[index + 1]
            if ends_run:
                frames += decoder.decode(None)
            if decoder.has_failed:
                self._note_damage()
            for frame in frames:
                if restart is not None and frame.pts >= restart:
                    if frame.pts != restart or frame.pict_type != INTRA_PICTURE:
                        return  # with intra refresh, a "key frame" is no whole picture
                    restart = None
                yield frame


def _aperture(container: Container, stream: Stream, file: MediaFile) -> Aperture | None:
    if not container.format.name.startswith("mov"):
        return None
    with file.open() as source:
        return read_aperture(source, stream.id)


def _delay(container: Container, timeline: Timeline) -> float:
    """From the start of the earliest track to the first frame that can be decoded."""
    if container.start_time is None:
        return 0.0
    delay = float(int(timeline.ticks[0]) * timeline.seconds_per_tick - Fraction(container.start_time, 10**6))
    return delay if delay > SHORTEST_DELAY_SECONDS else 0.0


def _has_presentation_times(container: Container, packets: np.ndarray) -> bool:
    """Whether each packet says when it is shown. FFmpeg guesses that for AVI, and guesses wrongly."""
    return container.format.name != "avi" and NO_TIME not in packets["pts"] and bool(packets["is_key"].any())
