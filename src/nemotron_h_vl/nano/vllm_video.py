"""How vLLM samples, times and words a video, where that differs from the published processor."""

import math
from collections.abc import Sequence

import numpy as np

from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_files import VideoFile
from nemotron_h_vl.nano.video_processing import Sampling
from nemotron_h_vl.prompts.control_tokens import BREAK

DEFAULT_NUM_FRAMES = 32


class VllmSampling(Sampling):
    """`num_frames` and `fps` mean what they do in `--media-io-kwargs`: both are upper bounds, and they combine."""

    def __init__(self, limits: Limits, fps: float | None = None, num_frames: int | None = None) -> None:
        super().__init__(limits, num_frames=num_frames)
        self.fps = Sampling(limits, fps).fps

    def choose_in_file(self, file: VideoFile) -> tuple[np.ndarray, list[int]]:
        """Evenly by number and rounded down, as if the frame rate were constant."""
        total = len(file.times)
        rate = file.average_rate or total / file.duration
        count = min(total, self.num_frames or DEFAULT_NUM_FRAMES, self.max_frames)
        if self.fps is not None:
            count = max(1, min(count, math.floor(total / rate * self.fps)))
        return self.clock(np.arange(total), rate), np.linspace(0, total - 1, count).astype(int).tolist()

    def clock(self, numbers: np.ndarray, rate: float) -> np.ndarray:
        """A frame lasts a whole number of milliseconds, so at 30 a second the times run 1% slow."""
        return np.asarray(numbers * int(1000 / rate) / 1000)

    def join(self, lines: Sequence[str]) -> str:
        """No heading and no last newline. The first label shares no token with the text before it."""
        return BREAK + "\n".join(lines)
