"""Sound files whose content is known: a tone in each channel."""

import av
import numpy as np

CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".m4a": "aac", ".ogg": "libopus", ".mp4": "aac"}
CODECS[".mkv"] = "pcm_s16le"


def tone(hertz, seconds, rate=16_000):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_sound(path, channels, rate, frames=(), delay=0):
    """`channels` are one or two arrays. With `frames`, 2 a second, it is a video whose sound starts after `delay`."""
    layout = "mono" if len(channels) == 1 else "stereo"
    with av.open(str(path), "w") as container:
        if len(frames):
            video = container.add_stream("mpeg4", 2)
            video.height, video.width = frames[0].shape[:2]
        audio = container.add_stream(CODECS[path.suffix], rate, layout=layout)
        for picture in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        if len(frames):
            container.mux(video.encode())
        frame = av.AudioFrame.from_ndarray(np.stack(channels), "fltp", layout)
        frame.sample_rate = rate
        frame.pts = delay * rate
        container.mux([*audio.encode(frame), *audio.encode()])
    return path
