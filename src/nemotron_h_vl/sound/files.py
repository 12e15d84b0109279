"""Decode and resample sound with PyAV."""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import groupby

import numpy as np

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_decoder import CONTAINERS, moving_picture, open_container
from nemotron_h_vl.media.video_files import SHORTEST_DELAY_SECONDS
from nemotron_h_vl.media.video_packets import DURATION_SLACK_SECONDS, Container, Frame, Stream

SAMPLING_RATE = 16_000
SOUND_CONTAINERS = f"{CONTAINERS},wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3,eac3,wv,ape"
TAG_SECONDS = 0.1  # a tag inside an MP3 is no sound, and costs a packet or two. Losing more than this is damage
SAMPLES_PER_FRAME = 2**20  # of an array, for the resampler


class SoundFile:
    """`seconds` comes from the packets, without decoding any. It is a little short, as they hold padding too."""

    def __init__(self, file: MediaFile, limits: Limits) -> None:
        self.file = file
        self.limits = limits
        with _open(file) as container:
            stream = _choose_stream(container)
            self.delay = _delay(container, stream)
            self.seconds = max(self._measure(container, stream) - DURATION_SLACK_SECONDS, 0.0)

    def read(self) -> np.ndarray:
        """Mono, at 16 kHz. A track that starts after its video's picture begins with silence."""
        pieces = [np.zeros(round(self.delay * SAMPLING_RATE), np.float32)]
        count = len(pieces[0])
        with _open(self.file) as container:
            for piece in _to_mono(self._decode(container, _choose_stream(container))):
                pieces.append(piece)
                count += len(piece)
                self._check_length(count / SAMPLING_RATE - DURATION_SLACK_SECONDS)
            samples = np.concatenate(pieces)
            if len(pieces) == 1 or not np.isfinite(samples).all():
                raise OSError("it is damaged, or holds no samples")
        return samples

    def _measure(self, container: Container, stream: Stream) -> float:
        seconds = self.delay
        is_whole = True
        for packet in container.demux(stream):
            if packet.size:
                seconds += float((packet.duration or 0) * stream.time_base)
                is_whole = not packet.is_corrupt
                self._check_length(seconds - DURATION_SLACK_SECONDS)
        if not is_whole:  # no error, because a WAV file that was written to a pipe looks the same
            warnings.warn(f"The sound {self.file.name} may be cut off: it ends at {seconds:.2f} s.", stacklevel=1)
        return seconds

    def _decode(self, container: Container, stream: Stream) -> Iterator[Frame]:
        av = importlib.import_module("av")
        reached = 0.0
        lost = 0.0
        for packet in container.demux(stream):
            seconds = float((packet.duration or 0) * stream.time_base)
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                lost += seconds or TAG_SECONDS
                if lost > TAG_SECONDS:
                    raise OSError(f"it is damaged at {reached:.2f} s") from error
            reached += seconds

    def _check_length(self, seconds: float) -> None:
        self.limits.enforce_seconds(seconds, "it lasts at least")


def tracks_of(file: MediaFile) -> set[str]:
    """Which of "video" and "audio" it has. The cover of an album is no video."""
    with _open(file) as container:
        present = {"video": moving_picture(container) is not None, "audio": bool(container.streams.audio)}
    return {kind for kind, is_present in present.items() if is_present}


def resample(mono: np.ndarray, rate: int) -> np.ndarray:
    """Floats at `rate` -> at 16 kHz."""
    if rate == SAMPLING_RATE:
        return mono
    try:
        av = importlib.import_module("av")
    except ImportError:
        raise ValueError(f"Resampling from {rate:,} Hz to {SAMPLING_RATE:,} needs PyAV: pip install av") from None

    def frames() -> Iterator[Frame]:
        padded = np.pad(mono, (0, rate // 100))  # the resampler gives nothing for less than its filter's length
        for start in range(0, len(padded), SAMPLES_PER_FRAME):
            frame = av.AudioFrame.from_ndarray(padded[None, start : start + SAMPLES_PER_FRAME], "flt", "mono")
            frame.sample_rate = rate
            yield frame

    length = -(-len(mono) * SAMPLING_RATE // rate)
    resampled = np.concatenate([np.zeros(0, np.float32), *_to_mono(frames())])[:length]
    return np.pad(resampled, (0, length - len(resampled)))


def _to_mono(frames: Iterable[Frame]) -> Iterator[np.ndarray]:
    """The mean of the channels, at 16 kHz. Recordings that were joined may change their rate or channels."""
    av = importlib.import_module("av")
    for _, run in groupby(frames, key=lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=SAMPLING_RATE)
        for frame in run:
            yield from map(_mean_of_channels, resampler.resample(frame))
        yield from map(_mean_of_channels, resampler.resample(None))


def _mean_of_channels(frame: Frame) -> np.ndarray:
    return np.asarray(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))


def _open(file: MediaFile) -> AbstractContextManager[Container]:
    return open_container(file, "sound", SOUND_CONTAINERS)


def _choose_stream(container: Container) -> Stream:
    stream = container.streams.best("audio")
    if stream is None or not stream.codec_context:
        raise OSError("it has no sound track that FFmpeg decodes")
    return stream


def _delay(container: Container, stream: Stream) -> float:
    """From the start of the earliest track, which is where the frames' times count from."""
    if container.start_time is None or stream.start_time is None:
        return 0.0
    delay = float(stream.start_time * stream.time_base - container.start_time / 10**6)
    return delay if delay > SHORTEST_DELAY_SECONDS else 0.0
