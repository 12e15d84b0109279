"""Whatever a caller has as a video -> the frames to use, and their times."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, cast
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from torch import Tensor

from nemotron_h_vl.media.files import FileSource, MediaFile, is_data_url, is_file_source, is_stream, is_url, local_path
from nemotron_h_vl.media.images import ImageSource, Picture, identify
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.tiled import Kind, Tiled, is_tiled
from nemotron_h_vl.media.video_files import VideoFile
from nemotron_h_vl.media.video_io import FRAME_SUFFIXES, frame_paths
from nemotron_h_vl.media.video_sampling import Metadata, Sampling

# A file, a folder of frames, a list of frames or a four-axis array.
VideoSource: TypeAlias = FileSource | Sequence[ImageSource] | np.ndarray | Tensor
Videos: TypeAlias = VideoSource | Tiled | Sequence["Videos"] | None


class Video:
    """A video whose frames are chosen, but not yet decoded. `times` is None if nothing says when they were taken."""

    kind: Kind = "video"

    def __init__(self, source: VideoSource, metadata: Metadata | None, sampling: Sampling, limits: Limits) -> None:
        self.limits = limits
        self.file: VideoFile | None = None
        path = local_path(source, limits)
        if path is not None and path.is_dir():
            source = frame_paths(path)
        if is_file_source(source):
            if metadata is not None:
                raise ValueError("video_metadata is for frames. A video file has its own times: give None for it.")
            self.file = VideoFile(MediaFile.of(source, limits), limits, sampling.corrects_frames)
            choice = sampling.choose_in_file(self.file)
        else:
            frames = cast(Sequence[ImageSource], source)
            choice = sampling.choose_among_frames(len(frames), metadata or {})
            self.frames = [frames[index] for index in choice.indices]
        self.indices = choice.indices
        self._all_times = choice.times

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def times(self) -> list[float] | None:
        return None if self._all_times is None else list(self._all_times[self.indices].tolist())

    def read(self) -> Iterator[tuple[int, np.ndarray]]:
        """(number, RGB values) for each chosen frame, one at a time.

        If a chosen frame turns out to be damaged, its neighbour takes its place and the numbers start again. So the
        length, which can only fall, and the times are final only afterwards.
        """
        if self.file is None:
            return enumerate(Picture(frame, self.limits).read() for frame in self.frames)
        return self._read_file(self.file)

    def _read_file(self, file: VideoFile) -> Iterator[tuple[int, np.ndarray]]:
        for _ in range(2):
            found = 0
            for number, rgb in file.read(self.indices):
                found += 1
                yield number, rgb
            if found == len(self):
                return
            self.indices = file.nearest_decodable(self.indices)
        with file.file.reading("video"):
            raise OSError("it is damaged, and gives other frames each time that it is decoded")


def with_metadata(videos: Videos, metadata: object) -> list[tuple[VideoSource, Metadata | None]]:
    """`metadata` has a `VideoMetadata`, a dict or None for each video, and may be nested as the videos are."""
    sources = list(each_video(videos))
    entries = [None] * len(sources) if metadata is None else list(each_metadata(metadata))
    if len(entries) != len(sources):
        raise ValueError(f"video_metadata describes {len(entries)} video(s), but there are {len(sources)}.")
    return list(zip(sources, entries, strict=True))


def each_video(videos: Videos) -> Iterator[VideoSource]:
    """The videos in one video, a list, a list of lists or a five-axis array."""
    if videos is None:
        return
    if _is_frame(videos):
        name = f" ({os.fspath(videos)[:200]!r})" if isinstance(videos, str | os.PathLike) else ""
        raise ValueError(
            f"An image{name} stands where a video should. Put the frames of each video in a list; of "
            "animated images, only a GIF is a video."
        )
    if is_video(videos):
        yield cast(VideoSource, videos)
    elif isinstance(videos, list | tuple) or getattr(videos, "ndim", None) == 5:
        for item in cast(Sequence[Videos], videos):
            yield from each_video(item)
    else:
        raise TypeError(f"A video is a file, a folder, a list of frames or an array, not {type(videos).__name__}.")


def is_video(value: object) -> bool:
    """Whether this is one video, and not a list of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(_is_frame(item) for item in value)
    return is_file_source(value) or is_tiled(value) or getattr(value, "ndim", None) == 4


def _is_frame(value: object) -> bool:
    """Tells a list of frames from a list of videos, and opens no path or URL to do so. A GIF counts as a video."""
    if isinstance(value, io.BytesIO):
        return _is_encoded_frame(value.getvalue())
    if is_stream(value):
        return _is_name_of_frame(str(getattr(value, "name", "")))
    if isinstance(value, bytes | bytearray):
        return _is_encoded_frame(value)
    if isinstance(value, str | os.PathLike):
        return _is_name_of_frame(str(os.fspath(value)))
    return isinstance(value, Image.Image) or getattr(value, "ndim", None) in (2, 3)


def _is_encoded_frame(content: bytes | bytearray) -> bool:
    with suppress(OSError, ValueError), identify(MediaFile(content, Limits())) as image:
        return image is not None and image.format != "GIF"
    return False


def _is_name_of_frame(name: str) -> bool:
    if is_data_url(name):
        return name.startswith("data:image/") and not name.startswith("data:image/gif")
    path = urlsplit(name).path if is_url(name) else name
    return path.lower().endswith(FRAME_SUFFIXES)


def each_metadata(metadata: object) -> Iterator[Metadata | None]:
    if isinstance(metadata, list | tuple):
        for item in metadata:
            yield from each_metadata(item)
    elif metadata is None or isinstance(metadata, Mapping):
        yield metadata
    else:
        yield vars(metadata)
