"""How vLLM samples and times a video, where that differs from the published processor."""

import math

import numpy as np

from nemotron_h_vl.media.limits import Limits, positive_number
from nemotron_h_vl.media.video_files import VideoFile
from nemotron_h_vl.media.video_sampling import Choice, Sampling

DEFAULT_NUM_FRAMES = 32


class VllmSampling(Sampling):
    """`num_frames` and `fps` mean what they do in `--media-io-kwargs`: both are upper bounds, and they combine."""

    corrects_frames = False

    def __init__(self, limits: Limits, fps: float | None = None, num_frames: int | None = None) -> None:
        super().__init__(limits, num_frames=num_frames)
        self.fps = None if fps is None else positive_number("fps", fps)

    def choose_in_file(self, file: VideoFile) -> Choice:
        """Evenly by number and rounded down, as if the frame rate were constant."""
        total = len(file.times)
        rate = file.average_rate or total / file.duration
        count = min(total, self.num_frames or DEFAULT_NUM_FRAMES, self.max_frames)
        if self.fps is not None:
            allowed_by_fps = math.floor(total / rate * self.fps)
            count = max(1, min(count, allowed_by_fps))
        indices = np.linspace(0, total - 1, count).astype(int)
        return Choice(self.timestamps(np.arange(total), rate), indices.tolist())

    def timestamps(self, numbers: np.ndarray, rate: float) -> np.ndarray:
        """A frame lasts a whole number of milliseconds, so at 30 a second the times run 1% slow."""
        milliseconds_per_frame = int(1000 / rate)
        return np.asarray(numbers * milliseconds_per_frame / 1000)
