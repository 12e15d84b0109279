"""The processor's peak memory for 128 frames of a 720p H.264 clip, and of the same clip many times over."""

import argparse
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from benchmarks.common.inputs import photograph
from benchmarks.common.measure import CPU, describe, in_new_process, peak_bytes
from benchmarks.common.models import nano_processor
from benchmarks.common.report import markdown_table

CLIP_SECONDS = 64
FRAME_RATE = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--laps", type=int, nargs="+", default=[1, 10, 57], help=f"how often each video repeats its {CLIP_SECONDS} s"
    )


def run(args: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        video = Path(folder, "repeated.mp4")
        in_new_process(write_clip, clip)
        for laps in args.laps:
            in_new_process(repeat_clip, clip, video, laps)
            rows.append([f"{laps * CLIP_SECONDS} s", *in_new_process(measure_processor, video)])
    print(f"{describe(CPU)}\n")
    print(markdown_table(["Length", "Frames", "Peak memory", "Added by the call", "Time"], rows))


def write_clip(path: Path) -> None:
    scene = np.array(photograph().resize((1280, 720)))
    settings = {"preset": "ultrafast", "g": "60"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, settings, width=1280, height=720)
        for number in range(CLIP_SECONDS * FRAME_RATE):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, number, axis=1), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def repeat_clip(clip: Path, path: Path, laps: int) -> None:
    """Copies the packets with later times, which needs no encoding."""
    with av.open(str(clip)) as template, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(template.streams.video[0])
        for lap in range(laps):
            with av.open(str(clip)) as source:
                for packet in source.demux():
                    if not packet.size:
                        continue
                    shift = int(lap * CLIP_SECONDS / packet.time_base)
                    packet.pts += shift
                    packet.dts += shift
                    packet.stream = stream
                    container.mux(packet)


def measure_processor(path: Path) -> list[str]:
    processor = nano_processor()
    before = peak_bytes(CPU)
    start = time.perf_counter()
    frames = processor(text="<video>", videos=path, return_tensors="pt").pixel_values_videos
    seconds = time.perf_counter() - start
    peak = peak_bytes(CPU)
    return [str(len(frames)), f"{peak / 1e6:.0f} MB", f"{(peak - before) / 1e6:.0f} MB", f"{seconds:.1f} s"]
