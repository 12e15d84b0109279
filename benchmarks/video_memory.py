"""The processor's peak memory for 128 frames of a 720p H.264 clip, and of the same clip many times over.

python benchmarks/video_memory.py
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
from full_width import photograph
from measure import describe, in_new_process, peak_bytes
from transformers import AutoTokenizer

from nemotron_h_vl import NemotronNanoVLV2ImageProcessor, NemotronNanoVLV2Processor, demo, register

CPU, SECONDS, RATE = torch.device("cpu"), 64, 30


def write_clip(path: Path) -> None:
    scene = np.array(photograph().resize((1280, 720)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "g": "60"}, width=1280, height=720)
        for number in range(SECONDS * RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, number, axis=1), "rgb24")))
        container.mux(stream.encode())


def repeat_clip(clip: Path, path: Path, times: int) -> None:
    with av.open(str(clip)) as template, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(template.streams.video[0])
        for lap in range(times):
            with av.open(str(clip)) as source:
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = int(lap * SECONDS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)


def process(path: Path) -> tuple[int, int, int, float]:
    register()
    processor = NemotronNanoVLV2Processor(
        NemotronNanoVLV2ImageProcessor(), AutoTokenizer.from_pretrained(demo.CHECKPOINT)
    )
    before, start = peak_bytes(CPU), time.perf_counter()
    frames = len(processor(text="<video>", videos=path, return_tensors="pt").pixel_values_videos)
    return frames, peak_bytes(CPU), peak_bytes(CPU) - before, time.perf_counter() - start


def main() -> None:
    print(f"{describe(CPU)}\n\n| Length | Frames | Peak memory | Added by the call | Time |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        clip, path = Path(folder, "clip.mp4"), Path(folder, "repeated.mp4")
        in_new_process(write_clip, clip)
        for times in (1, 10, 57):
            in_new_process(repeat_clip, clip, path, times)
            frames, peak, added, seconds = in_new_process(process, path)
            print(f"| {times * SECONDS} s | {frames} | {peak / 1e6:.0f} MB | {added / 1e6:.0f} MB | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
