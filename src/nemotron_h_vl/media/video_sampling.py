"""Choose which frames of a video to use, and say when each was taken."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nemotron_h_vl.media.limits import Limits, positive_integer, positive_number
from nemotron_h_vl.media.video_files import VideoFile

DEFAULT_FPS = 2.0
ROUNDING_SLACK_SECONDS = 0.002  # keeps a duration that was rounded up from adding a sample

# The fields of transformers' `VideoMetadata`. Only `fps` and `frames_indices` are read.
Metadata: TypeAlias = Mapping[str, Any]


class Choice(NamedTuple):
    times: np.ndarray | None  # of all the frames, in seconds; None if nothing says when they were taken
    indices: list[int]  # of the frames to use


class Sampling:
    """Takes `fps` frames a second or `num_frames` in all, evenly, and never more than `max_frames`."""

    corrects_frames = True  # whether a file's frames are deinterlaced, tone-mapped and cropped as by a player

    def __init__(self, limits: Limits, fps: float | None = None, num_frames: int | None = None) -> None:
        if fps is not None and num_frames is not None:
            raise ValueError(f"fps={fps} and num_frames={num_frames} each choose the frames. Give one of them.")
        self.fps = None if fps is None else positive_number("fps", fps)
        self.num_frames = None if num_frames is None else positive_integer("num_frames", num_frames)
        self.max_frames = limits.max_frames
        limits.enforce("max_frames", self.num_frames or 1, f"num_frames is {num_frames}")

    def choose_in_file(self, file: VideoFile) -> Choice:
        indices = self._choose(file.times, file.duration, self.fps or DEFAULT_FPS)
        return Choice(file.start + file.times, indices)

    def choose_among_frames(self, count: int, metadata: Metadata) -> Choice:
        """Frames count as sampled already, as they do for the published processor, unless the call asks for fewer."""
        if not count:
            raise ValueError("The video has no frames.")
        numbers = _frame_numbers(count, metadata)
        if metadata.get("fps") is None:  # then the call's fps can only say how the frames were sampled
            times = None if self.fps is None else self.timestamps(numbers, self.fps)
            return Choice(times, self._choose(np.arange(count), count, None))
        rate = positive_number("The fps of video_metadata", metadata["fps"])
        elapsed = (numbers - numbers[0]) / rate
        duration = elapsed[-1] + 1 / rate
        return Choice(self.timestamps(numbers, rate), self._choose(elapsed, duration, self.fps))

    def timestamps(self, numbers: np.ndarray, rate: float) -> np.ndarray:
        """The times in seconds of the frames with these numbers, at `rate` frames a second."""
        return np.asarray(numbers / rate)

    def _choose(self, times: np.ndarray, duration: float, fps: float | None) -> list[int]:
        """Indices into ascending `times`, which start at 0. Without `fps` or `num_frames`, as many as allowed."""
        if fps is not None and self.num_frames is None:
            samples = (duration - ROUNDING_SLACK_SECONDS) * fps
            if samples <= self.max_frames:
                moments = np.arange(max(1, math.ceil(samples))) / fps
                return sorted(set(_nearest(times, moments).tolist()))
        count = min(self.num_frames or self.max_frames, len(times))
        moments = np.linspace(0, times[-1], count)
        return _make_distinct(_nearest(times, moments), len(times))


def _frame_numbers(count: int, metadata: Metadata) -> np.ndarray:
    """Each frame's number in the video that it was taken from."""
    given = metadata.get("frames_indices")
    numbers = np.arange(count) if given is None else np.asarray(given)
    if numbers.shape != (count,) or (np.diff(numbers) < 0).any():
        raise ValueError(f"frames_indices must have an index for each of the {count} frames, in ascending order.")
    return numbers


def _nearest(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The index of the frame nearest to each moment. A tie goes to the earlier frame."""
    midpoints = (times[:-1] + times[1:]) / 2
    return np.asarray(np.searchsorted(midpoints, moments - 1e-9))


def _make_distinct(indices: np.ndarray, total: int) -> list[int]:
    """Where the frame rate varies, several moments can share their nearest frame. They take its neighbours."""
    rank = np.arange(len(indices))
    skipped = np.maximum.accumulate(indices - rank)  # how many frames are left out before each
    skipped = skipped.clip(max=total - len(indices))
    return [int(index) for index in rank + skipped]
