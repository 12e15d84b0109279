"""List the packets of a video stream, which give the time of every frame without decoding any."""

import os
import struct
from array import array
from contextlib import suppress
from typing import Any, TypeAlias, cast

import numpy as np
from PIL import GifImagePlugin, Image

from nemotron_h_vl.media.files import MediaFile

# PyAV's classes. It is optional, and transformers would require it of a checkpoint whose code named it in an import.
Container: TypeAlias = Any
Stream: TypeAlias = Any
Packet: TypeAlias = Any
Frame: TypeAlias = Any

# Times are in ticks of the stream's clock: pts is when a frame is shown, and dts when it is decoded.
PACKET_FIELDS = [("pts", "i8"), ("dts", "i8"), ("duration", "i8"), ("is_key", "?"), ("is_shown", "?")]
NO_TIME = np.iinfo(np.int64).min
STATE_THEIR_DURATION = ("mov", "matroska", "avi")  # for the other containers, FFmpeg estimates it
DURATION_SLACK_SECONDS = 0.25
JOINABLE = ("mpegts", "mpeg")  # files of these formats can be joined by appending one to another
LONGEST_PAUSE_SECONDS = 10  # in those, FFmpeg takes a longer one for a jump of the clock
GIF_END = b"\0;"


def read_packets(container: Container, stream: Stream, file: MediaFile) -> np.ndarray:
    """The video's packets, without their data. Most demuxers take a file that is cut off without a word."""
    values = array("q")  # a list of tuples would take 20 MB for an hour
    seconds_reached = 0.0  # by any stream
    is_whole = True
    for packet in container.demux():
        if not packet.size:
            continue
        duration = packet.duration or 0
        end = (packet.pts or packet.dts or 0) + duration
        seconds_reached = max(seconds_reached, end * float(packet.time_base))
        if packet.stream_index == stream.index:
            pts = NO_TIME if packet.pts is None else packet.pts
            dts = NO_TIME if packet.dts is None else packet.dts
            values.extend((pts, dts, duration, packet.is_keyframe, not packet.is_discard))
            is_whole = not packet.is_corrupt
    as_integers = [(name, "i8") for name, _ in PACKET_FIELDS]
    packets = np.frombuffer(values, as_integers).astype(PACKET_FIELDS)

    if container.format.name == "gif":
        is_whole = _gif_is_whole(file)
    if not is_whole or _ends_early(container, stream, packets, seconds_reached):
        raise OSError(f"it is cut off at {seconds_reached:.2f} s")
    return packets


def join_recordings(container: Container, stream: Stream, packets: np.ndarray) -> None:
    """In recordings that were joined end to end, the clock jumps at a key frame. Make it run on instead."""
    if container.format.name.startswith("mov"):  # where it goes back for each cut of an edit list, over hidden frames
        return
    pts = packets["pts"]
    durations = packets["duration"].clip(min=1)
    jumps = pts[1:] < pts[:-1]
    if container.format.name in JOINABLE:
        pauses = (pts[1:] - pts[:-1] - durations[:-1]) * float(stream.time_base)
        jumps |= pauses > LONGEST_PAUSE_SECONDS
    for index in np.flatnonzero(packets["is_key"][1:] & jumps) + 1:
        earlier_ends = pts[:index] + durations[:index]
        pts[index:] += earlier_ends.max() - pts[index]


def packets_needed(packets: np.ndarray, ticks: list[int]) -> np.ndarray:
    """For each packet, whether it lies between a frame with one of these times and the key frame before it."""
    pts = packets["pts"]
    keys = np.flatnonzero(packets["is_key"])
    needed = np.zeros(len(packets), bool)
    for index in np.flatnonzero(np.isin(pts, ticks) & packets["is_shown"]).tolist():
        # A frame that is shown before the last key frame refers to the frames before that one.
        earlier_keys = keys[(keys <= index) & (pts[keys] <= pts[index])]
        needed[earlier_keys.max(initial=0) : index + 1] = True
    return needed


def _ends_early(container: Container, stream: Stream, packets: np.ndarray, seconds_reached: float) -> bool:
    """Whether the packets stop short of the duration that the header states."""
    if not container.format.name.startswith(STATE_THEIR_DURATION) or len(packets) == stream.frames:
        return False
    # A screen recording may hold its last frame as long as any other, and not say so.
    pts = np.sort(packets["pts"][packets["pts"] != NO_TIME])
    longest_gap = np.diff(pts).max(initial=0) * float(stream.time_base)
    stated_seconds = (container.duration or 0) / 1e6
    return bool(seconds_reached + longest_gap + DURATION_SLACK_SECONDS < stated_seconds)


def _gif_is_whole(file: MediaFile) -> bool:
    """Real GIFs may lack their trailer or have bytes after it. Then the last frame has to decode."""
    with file.open() as source, suppress(OSError, EOFError, IndexError, struct.error):
        source.seek(-len(GIF_END), os.SEEK_END)
        if source.read() != GIF_END:
            gif = cast(GifImagePlugin.GifImageFile, Image.open(source, formats=["GIF"]))
            gif.seek(gif.n_frames - 1)
            gif.load()
        return True
    return False
