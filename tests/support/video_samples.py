"""Video files whose frames show their own number, so that a test can tell which were decoded."""

import re
from fractions import Fraction

import numpy as np
import pytest

BITS, BAR = 12, 8
CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".ts": "libx264", ".webm": "libvpx-vp9"}
CODECS |= {".avi": "mpeg4", ".h264": "libx264", ".gif": "gif", ".mpg": "mpeg2video", ".nut": "mpeg4"}


def numbered_frame(number):
    """A bar for each bit."""
    bars = (255 * (number >> np.arange(BITS) & 1)).astype(np.uint8).repeat(BAR)
    return np.tile(bars[None, :, None], (32, 1, 3))


def frame_numbers(tiles):
    """From normalised tiles."""
    centres = ((np.arange(BITS) + 0.5) / BITS * tiles.shape[-1]).astype(int)
    return [int(sum(int(bit) << place for place, bit in enumerate(tile[1, 8, centres] > 0))) for tile in tiles]


def sampled(processor, video, **options):
    """The numbers that the frames show, and the times that the prompt gives them."""
    inputs = processor(text="<video>", videos=video, **options)
    times = re.findall(r"sampled at (\S+) seconds", processor.decode(inputs.input_ids[0]))
    return frame_numbers(inputs.pixel_values_videos), times


def seconds(times):
    return [f"{time:.2f}" for time in times]


def write_video(path, frames, rate=10, times=None, codec=None, settings=None, audio_seconds=0, prepare=None, **muxer):
    """`frames` is a count or a list of arrays. `times`, in milliseconds, gives a variable rate."""
    av = pytest.importorskip("av")
    frames = [numbered_frame(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec or CODECS[path.suffix], rate=rate, options=settings or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.gop_size = "rgb8" if path.suffix == ".gif" else "yuv420p", 24
        stream.codec_context.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if prepare:
            prepare(stream)
        audio = container.add_stream("libopus" if path.suffix == ".webm" else "aac", 48000) if audio_seconds else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 48000 * audio_seconds), np.float32), "fltp", "stereo")
            silence.rate, silence.pts = 48000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path
