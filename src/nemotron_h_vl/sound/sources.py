"""Whatever a caller has as a sound -> mono samples at 16 kHz."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from nemotron_h_vl.media.files import FileSource, MediaFile, is_file_source
from nemotron_h_vl.media.limits import Limits, positive_integer
from nemotron_h_vl.media.tiled import Kind, Tiled
from nemotron_h_vl.sound.files import SAMPLING_RATE, SoundFile, resample

MAX_CHANNELS = 8
RATES = range(1_000, 768_001)  # in Hz. A rate outside them is a mistake, such as kHz
LOUDEST_FLOAT = 100  # far beyond any overshoot of a decoder or a mix

Samples: TypeAlias = np.ndarray | Tensor | Sequence[float]
# Samples may come with their rate: in a pair, or as a data set's {"array": ..., "sampling_rate": ...}.
SoundSource: TypeAlias = FileSource | Samples | tuple[Samples, int] | tuple[int, Samples] | Mapping[str, Any]
Sounds: TypeAlias = SoundSource | Tiled | Sequence["Sounds"] | None


class Sound:
    """A sound that lasts at least `seconds`, before any of it is decoded. `rate` is for samples that state none."""

    kind: Kind = "audio"

    def __init__(self, source: SoundSource, limits: Limits, rate: int | None = None) -> None:
        content, stated_rate = _unwrap(source)
        self.file: SoundFile | None = None
        if is_file_source(content):
            self.file = SoundFile(MediaFile.of(content, limits), limits)
            self.seconds = self.file.seconds
            return
        self.rate = check_rate(next(each for each in (stated_rate, rate, SAMPLING_RATE) if each is not None))
        self.channels = _channels_first(content)
        self.seconds = self.channels.shape[1] / self.rate
        limits.enforce_seconds(self.seconds, "The sound lasts")

    def read(self) -> Tensor:
        """Floats, in memory of their own."""
        if self.file is not None:
            return torch.from_numpy(self.file.read())
        mono = self.channels.mean(axis=0, dtype=np.float32)
        if self.channels.dtype.kind != "f":
            half_range = 2.0 ** (8 * self.channels.itemsize - 1)
            centre = half_range if self.channels.dtype.kind == "u" else 0.0
            mono = (mono - centre) / half_range
        if not np.isfinite(mono).all():
            raise ValueError("The sound has samples that are NaN or infinite.")
        _warn_of_wrong_scale(self.channels)
        return torch.from_numpy(resample(mono, self.rate))


def each_sound(sounds: Sounds) -> Iterator[SoundSource]:
    """The sounds in one sound, a list or a list of lists. An array is always one sound."""
    if is_list_of_sounds(sounds):
        for item in cast(Sequence[Sounds], sounds):
            yield from each_sound(item)
    elif sounds is not None:
        yield cast(SoundSource, sounds)


def is_list_of_sounds(value: object) -> bool:
    """And neither a list of samples nor a pair of samples and rate, which have a number at an end."""
    if not isinstance(value, list | tuple):
        return False
    return not any(isinstance(end, Real) for end in (*value[:1], *value[-1:]))


def check_rate(rate: object) -> int:
    hertz = positive_integer("sampling_rate", int(rate) if isinstance(rate, float) and rate.is_integer() else rate)
    if hertz not in RATES:
        raise ValueError(f"sampling_rate is {hertz:,}, and must be from {RATES[0]:,} to {RATES[-1]:,} Hz.")
    return hertz


def _unwrap(source: Any) -> tuple[Any, object]:
    """The file or the samples, and their rate if it is stated."""
    if hasattr(source, "get_all_samples"):  # torchcodec's decoder, which a data set's Audio column gives
        decoded = source.get_all_samples()
        return decoded.data, decoded.sample_rate
    if isinstance(source, Mapping):
        return _unwrap_dict(source)
    if isinstance(source, list | tuple) and len(source) == 2:
        first, second = source
        if not isinstance(first, Real):
            return first, second
        if not isinstance(second, Real):  # Gradio's order, and SciPy's
            return second, first
    return source, None


def _unwrap_dict(source: Mapping[str, Any]) -> tuple[Any, object]:
    """Samples must have their rate, or one under another key would go unnoticed."""
    samples = source.get("array")
    rate = source.get("sampling_rate")
    if samples is not None and rate is not None:
        content, own_rate = _unwrap(samples)
        return content, own_rate or rate
    file = source.get("bytes") or source.get("path")
    if samples is None and file:
        return file, None
    given = ", ".join(key for key, value in source.items() if value is not None) or "none of them"
    raise ValueError(f"A sound's dict has array and sampling_rate, or bytes, or path; this one has {given}.")


def _warn_of_wrong_scale(samples: np.ndarray) -> None:
    """16-bit values that were cast to floats are 90 dB too loud, and those cast to int32 are nearly silent."""
    peak = max(-float(samples.min()), float(samples.max()))
    is_too_loud = samples.dtype.kind == "f" and peak > LOUDEST_FLOAT
    is_too_quiet = samples.dtype == np.int32 and 0 < peak <= 2**15
    if is_too_loud or is_too_quiet:
        warnings.warn(
            f"The sound's samples reach {peak:,.0f}, but full scale is {'1' if is_too_loud else '2**31'} for "
            f"{samples.dtype}. If they are 16-bit values, pass them as an array of int16.",
            stacklevel=1,
        )


def _channels_first(samples: object) -> np.ndarray:
    """(channels, samples). Of two axes, the shorter one is the channels."""
    if isinstance(samples, Tensor):
        on_host = samples.detach().cpu()
        array = (on_host.float() if on_host.is_floating_point() else on_host).numpy()
    elif isinstance(samples, np.ndarray):
        array = samples
    elif isinstance(samples, list | tuple):
        array = np.asarray(samples, np.float32)
    else:
        raise TypeError(f"A sound is an array, (array, rate), a path, a URL or bytes, not {type(samples).__name__}.")
    is_pcm = array.dtype.kind in "iu" and array.itemsize <= 4
    if array.dtype.kind != "f" and not is_pcm:
        raise ValueError(f"A sound's samples are floats, or integers of 8, 16 or 32 bits; not {array.dtype}.")
    if not array.size:
        raise ValueError("The sound is empty.")
    if array.ndim == 1:
        return array[None]
    if array.ndim != 2 or min(array.shape) > MAX_CHANNELS:
        raise ValueError(
            f"A sound has one axis of samples, and may have another of up to {MAX_CHANNELS} channels; not the shape "
            f"{array.shape}. Put several sounds in a list."
        )
    return array if array.shape[0] <= array.shape[1] else array.T
