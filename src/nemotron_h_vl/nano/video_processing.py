"""Whatever a caller has as a video -> the frames to use, their times, and the text that stands for them."""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from torch import Tensor

from nemotron_h_vl.media.files import MediaFile, is_file_source, is_url, local_path
from nemotron_h_vl.media.images import Picture, identify
from nemotron_h_vl.media.limits import Limits, positive_integer, positive_number
from nemotron_h_vl.media.video_files import VideoFile
from nemotron_h_vl.media.video_io import FRAME_SUFFIXES, frame_paths
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor

DEFAULT_FPS = 2.0


class Sampling:
    """Which frames to take: `fps` a second or `num_frames` in all, evenly, and never more than `max_frames`."""

    def __init__(self, limits: Limits, fps: float | None = None, num_frames: int | None = None) -> None:
        if fps is not None and num_frames is not None:
            raise ValueError(f"fps={fps} and num_frames={num_frames} each choose the frames. Give one of them.")
        self.fps = None if fps is None else positive_number("fps", fps)
        self.num_frames = None if num_frames is None else positive_integer("num_frames", num_frames)
        self.max_frames = limits.max_frames
        limits.enforce("max_frames", self.num_frames or 1, f"num_frames is {num_frames}")

    def choose_in_file(self, file: VideoFile) -> tuple[np.ndarray, list[int]]:
        """The times of all its frames, and the indices of those to take."""
        return file.times, self.choose(file.times, file.duration, self.fps or DEFAULT_FPS)

    def clock(self, numbers: np.ndarray, rate: float) -> np.ndarray:
        """The times of these frames."""
        return np.asarray(numbers / rate)

    def join(self, lines: Sequence[str]) -> str:
        """A line for each frame -> the text of the video, as published."""
        return "".join(f"{line}\n" for line in ("This is a video:", *lines))

    def choose(self, times: np.ndarray, duration: float, fps: float | None) -> list[int]:
        """Indices into ascending `times`, which start at 0. Without `fps` or `num_frames`, as many as allowed."""
        if fps is not None and self.num_frames is None:
            # The slack keeps a rounded duration from adding a sample.
            samples = (duration - 0.002) * fps
            if samples <= self.max_frames:
                return sorted(set(_nearest(times, np.arange(max(1, math.ceil(samples))) / fps).tolist()))
        count = min(self.num_frames or self.max_frames, len(times))
        return _make_distinct(_nearest(times, np.linspace(0, times[-1], count)), len(times))


def _make_distinct(indices: np.ndarray, total: int) -> list[int]:
    """Where the frame rate varies, several moments can share their nearest frame. They take its neighbours."""
    rank = np.arange(len(indices))
    skipped = np.maximum.accumulate(indices - rank).clip(max=total - len(indices))  # frames left out before each
    return [int(index) for index in rank + skipped]


def _nearest(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.asarray(np.searchsorted((times[:-1] + times[1:]) / 2, moments - 1e-9))


class Video:
    """A video whose frames are chosen, but not yet decoded. `times` is None if nothing says when they were taken."""

    def __init__(self, source: Any, metadata: Mapping[str, Any] | None, sampling: Sampling, limits: Limits) -> None:
        self.sampling, self.limits = sampling, limits
        times: np.ndarray | None
        self.file: VideoFile | None = None
        if (path := local_path(source, limits)) is not None and path.is_dir():
            source = frame_paths(path)
        if is_file_source(source):
            if metadata is not None:
                raise ValueError("video_metadata is for frames. A video file has its own times: give None for it.")
            self.file = VideoFile(MediaFile.of(source, limits), limits)
            times, self.indices = sampling.choose_in_file(self.file)
        else:
            times, self.indices = _choose_among_frames(len(source), metadata or {}, sampling)
            self.frames = [source[index] for index in self.indices]
        self.times: list[float] | None = None if times is None else times[self.indices].tolist()

    def __len__(self) -> int:
        return len(self.indices)

    def read(self) -> Iterator[tuple[int, np.ndarray]]:
        """(number, RGB values) for each chosen frame, one at a time."""
        if self.file is not None:
            return self.file.read(self.indices)
        return enumerate(Picture(frame, self.limits).read() for frame in self.frames)

    def text(self, frame_text: str) -> str:
        moments = [""] * len(self) if self.times is None else [f" sampled at {t:.2f} seconds" for t in self.times]
        return self.sampling.join([f"Frame {j}{when}: {frame_text}" for j, when in enumerate(moments, 1)])


def tile_videos(
    videos: Sequence[Video], images: NemotronNanoVLV2ImageProcessor, decoded: dict[Any, Tensor] | None
) -> Tensor:
    """One tile for each frame. `decoded` carries the tiles of video files from one call to the next."""
    tiles, still_used = images.empty_tiles(sum(map(len, videos))), {}
    for video, own in zip(videos, tiles.split([len(video) for video in videos]), strict=True):
        if decoded is not None and video.file is not None:
            key = (video.file.file.digest(), *video.indices, images.image_size, *images.norm_mean, *images.norm_std)
            still_used[key] = own
            if key in decoded:
                own.copy_(decoded[key])
                continue
        for number, rgb in video.read():
            own[number] = images.cut_tiles(rgb, max_tiles=1)[0]
    if decoded is not None:
        decoded.clear()
        decoded.update(still_used)
    return tiles


def _choose_among_frames(
    count: int, metadata: Mapping[str, Any], sampling: Sampling
) -> tuple[np.ndarray | None, list[int]]:
    """Frames count as sampled already, as they do for the published processor, unless the call asks for fewer."""
    if not count:
        raise ValueError("The video has no frames.")
    numbers = np.arange(count) if metadata.get("frames_indices") is None else np.asarray(metadata["frames_indices"])
    if numbers.shape != (count,) or (np.diff(numbers) < 0).any():
        raise ValueError(f"frames_indices must have an index for each of the {count} frames, in ascending order.")
    if metadata.get("fps") is None:  # then the call's fps can only say how the frames were sampled
        times = None if sampling.fps is None else sampling.clock(numbers, sampling.fps)
        return times, sampling.choose(np.arange(count), count, None)
    rate = positive_number("The fps of video_metadata", metadata["fps"])
    elapsed = (numbers - numbers[0]) / rate
    return sampling.clock(numbers, rate), sampling.choose(elapsed, elapsed[-1] + 1 / rate, sampling.fps)


def is_video(value: Any) -> bool:
    """One video: a file, a folder, a list of frames or a four-axis array."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_frame, value))
    return is_file_source(value) or getattr(value, "ndim", None) == 4


def each_video(videos: Any) -> Iterator[Any]:
    """The videos in one video, a list, a list of lists or a five-axis array."""
    if is_video(videos) and not _is_frame(videos):
        yield videos
    elif isinstance(videos, list | tuple) or getattr(videos, "ndim", None) == 5:
        for item in videos:
            yield from each_video(item)
    elif _is_frame(videos):
        name = f" ({os.fspath(videos)[:200]!r})" if isinstance(videos, str | os.PathLike) else ""
        raise ValueError(
            f"An image{name} stands where a video should. Put the frames of each video in a list; of "
            "animated images, only a GIF is a video."
        )
    elif videos is not None:
        raise TypeError(f"A video is a file, a folder, a list of frames or an array, not {type(videos).__name__}.")


def _is_frame(value: Any) -> bool:
    """Tells a list of frames from a list of videos, and opens no path or URL to do so. A GIF counts as a video."""
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    elif hasattr(value, "read"):
        value = str(getattr(value, "name", ""))
    if isinstance(value, bytes | bytearray):
        with suppress(OSError, ValueError), identify(MediaFile(value, Limits())) as image:
            return image is not None and image.format != "GIF"
        return False
    if is_url(value, ("data:",)):
        return str(value).startswith("data:image/") and not str(value).startswith("data:image/gif")
    if isinstance(value, str | os.PathLike):
        return (urlsplit(str(value)).path if is_url(value) else str(os.fspath(value))).lower().endswith(FRAME_SUFFIXES)
    return isinstance(value, Image.Image) or getattr(value, "ndim", None) in (2, 3)


def pair_with_metadata(videos: Sequence[Any], metadata: Any) -> list[tuple[Any, Mapping[str, Any] | None]]:
    """`metadata` has a `VideoMetadata`, a dict or None for each video, and may be nested as the videos are."""
    entries = [None] * len(videos) if metadata is None else list(_flatten(metadata))
    if len(entries) != len(videos):
        raise ValueError(f"video_metadata describes {len(entries)} video(s), but there are {len(videos)}.")
    return list(zip(videos, entries, strict=True))


def _flatten(metadata: Any) -> Iterator[Mapping[str, Any] | None]:
    if isinstance(metadata, list | tuple):
        for item in metadata:
            yield from _flatten(item)
    else:
        yield metadata if metadata is None or isinstance(metadata, Mapping) else vars(metadata)
