"""Samples at 16 kHz -> clips of 30 s -> the log-mel features of each, and what they cost in tokens."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from nemotron_h_vl.sound.files import SAMPLING_RATE

CLIP_SAMPLES = 30 * SAMPLING_RATE
SHORTEST_CLIP = SAMPLING_RATE // 10
HOP = 160  # samples from one frame to the next
WINDOW = 400
FFT_SIZE = 512
MEL_BINS = 128
PREEMPHASIS = 0.97
FRAMES_PER_TOKEN = 8


def cut_clips(samples: Tensor) -> list[Tensor]:
    """Each is normalised and encoded alone. A very short one is padded with silence."""
    return [F.pad(clip, (0, max(SHORTEST_CLIP - len(clip), 0))) for clip in samples.split(CLIP_SAMPLES)]


def tokens_of_clip(frames: int) -> int:
    return math.ceil(frames / FRAMES_PER_TOKEN)


def tokens_of_sound(samples: int) -> int:
    whole_clips, rest = divmod(samples, CLIP_SAMPLES)
    last_clip = tokens_of_clip(max(rest, SHORTEST_CLIP) // HOP) if rest else 0
    return whole_clips * tokens_of_clip(CLIP_SAMPLES // HOP) + last_clip


def log_mel(clip: Tensor) -> Tensor:
    """(samples,) -> (frames, mel bins). Each bin has mean 0 and deviation 1 over the clip."""
    emphasised = torch.cat([clip[:1], clip[1:] - PREEMPHASIS * clip[:-1]])
    window = torch.hann_window(WINDOW, periodic=False, dtype=clip.dtype, device=clip.device)
    spectrum = torch.stft(emphasised, FFT_SIZE, HOP, WINDOW, window, pad_mode="constant", return_complex=True)
    power = spectrum.T[: len(clip) // HOP].abs().square()
    energies = (power @ clip.new_tensor(mel_filters()) + 2**-24).log()
    return (energies - energies.mean(dim=0)) / (energies.std(dim=0) + 1e-5)


@functools.cache
def mel_filters() -> np.ndarray:
    """(frequencies, mel bins)."""
    frequencies = FFT_SIZE // 2 + 1
    return mel_filter_bank(frequencies, MEL_BINS, 0, SAMPLING_RATE / 2, SAMPLING_RATE, "slaney", "slaney")
