"""`nemotron-h-vl batch` on drawn scenes with the demo model: beside one at a time, and its peak memory.

The times are those of the whole command, less the imports: finding the files, loading the model and writing the rows.
"""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.common.measure import CPU, describe, in_new_process, median_seconds, peak_bytes
from benchmarks.common.report import markdown_table
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.demo.scenes import choose_figures, draw_scene

QUESTION = "What is in the picture?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=("speed", "memory"))
    parser.add_argument("--images", type=int, default=200, help="memory is also measured with ten times as many")
    parser.add_argument("--repeats", type=int, default=3)


def run(args: argparse.Namespace) -> None:
    print(f"{describe(CPU)}\n")
    with tempfile.TemporaryDirectory() as folder:
        measure = compare_speed if args.part == "speed" else compare_memory
        measure(Path(folder), args)


def compare_speed(folder: Path, args: argparse.Namespace) -> None:
    scenes = draw_scenes(folder, args.images)
    alone = folder / "alone.jsonl"
    batched = folder / "batched.jsonl"
    commands = [partial(answer, scenes, alone, "--batch-size=1"), partial(answer, scenes, batched)]
    alone_seconds, batched_seconds = median_seconds(commands, CPU, args.repeats)
    same = len(read_answers(alone).items() & read_answers(batched).items())
    print(f"one at a time  {alone_seconds:.2f} s")
    print(f"batched        {batched_seconds:.2f} s")
    print(f"speed-up       {alone_seconds / batched_seconds:.1f}")
    print(f"same answers   {same} of {args.images}")


def compare_memory(folder: Path, args: argparse.Namespace) -> None:
    rows = []
    for count in (args.images, 10 * args.images):
        peak = in_new_process(peak_of_answering, draw_scenes(folder, count), folder / "answers.jsonl")
        rows.append([f"{count:,}", f"{peak / 1e6:.0f} MB"])
    print(markdown_table(["Images", "Peak memory"], rows))


def draw_scenes(parent: Path, count: int) -> Path:
    folder = parent / f"{count} scenes"
    folder.mkdir()
    rng = Random(0)
    for number in range(count):
        draw_scene(choose_figures(rng), rng).save(folder / f"{number}.png")
    return folder


def answer(scenes: Path, output: Path, *flags: str) -> None:
    command = ["batch", QUESTION, str(scenes), f"--output={output}", "--overwrite", "--model=demo", "--device=cpu"]
    with redirect_stderr(io.StringIO()) as shown:
        status = main([*command, *flags])
    if status:
        raise RuntimeError(shown.getvalue())


def peak_of_answering(scenes: Path, output: Path) -> int:
    answer(scenes, output)
    return peak_bytes(CPU)


def read_answers(path: Path) -> dict[str, str]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {row["source"]: row["answer"] for row in rows}
