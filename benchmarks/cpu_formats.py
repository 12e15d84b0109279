"""The slice `M-M*-` as NVFP4, FP8 and BF16 on a CPU, beside llama.cpp and the speed of reading the weights.

It needs the packages gguf and llama-cpp-python, the second built on this machine. `make bench` installs them.
"""

import argparse
import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.generation import time_streamed_step
from benchmarks.common.inputs import random_ids
from benchmarks.common.llama_peer import LlamaPeer, LlamaProcess, native_llama, quantize
from benchmarks.common.measure import CPU, describe, medians, seconds_of
from benchmarks.common.memory_speed import MemoryReader, bytes_of_a_step
from benchmarks.common.models import SLICE, random_language_model
from benchmarks.common.packed_layers import packed_copy
from benchmarks.common.report import markdown_table, write_to_docs
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.ops import native_library

PROMPT = 256
STEPS = 16
# Each of our formats, and llama.cpp's of about its size.
PEERS = {"NVFP4": ["NVFP4", "Q4_0", "Q4_K_M", "IQ4_NL"], "FP8": ["Q8_0"], "BF16": ["BF16"]}
MIN_SIMILARITY = 0.9  # of the two programs' logits; 4 bits move them by about a quarter of their size
HEADER = ["Weights", "Program", "Prefill of 256, tokens/s", "Decoding, tokens/s", "Share of the memory's speed"]
Row = list[str]


class Entrant(NamedTuple):
    weights: str
    program: str
    time_prefill: Callable[[], float]
    time_step: Callable[[], float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep llama.cpp's 5 GB of files here, for the next run")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    if not native_library.has_kernels():
        raise SystemExit(f"There are no CPU kernels to measure. {native_library.why_missing()}")
    versions = f"llama-cpp-python {native_llama().__version__}, kernels {native_library.describe_kernels()}"
    plain = random_language_model(CPU, torch.bfloat16, hybrid_override_pattern=SLICE)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for weights in PEERS:
            rows += format_rows(weights, plain, folder, args.repeats)
    text = f"{describe(CPU)}, {versions}.\n\n{markdown_table(HEADER, rows)}"
    print(text)
    if args.write:
        write_to_docs("cpu formats", text)


def format_rows(weights: str, plain: NemotronHForCausalLM, folder: Path, repeats: int) -> list[Row]:
    model = plain if weights == "BF16" else packed_copy(plain, weights)
    ids = random_ids(1, PROMPT, CPU)
    logits = model(ids, logits_to_keep=1).logits[0, 0]
    time_prefill = partial(seconds_of, partial(model.generate, ids, max_new_tokens=1), CPU)
    time_step = partial(time_streamed_step, model, STEPS, input_ids=ids[:, :2])
    entrants = [Entrant(weights, "This model", time_prefill, time_step)]
    with LlamaProcess() as process:
        for form in PEERS[weights]:
            path = gguf_file(form, model if form == weights else plain, folder)
            entrants.append(llama_entrant(form, process, path, ids[0].tolist(), logits))
        return timed_rows(entrants, bytes_of_a_step(model), repeats)


def gguf_file(form: str, model: NemotronHForCausalLM, folder: Path) -> Path:
    """BF16 and NVFP4 hold the model's own numbers. llama.cpp makes the other forms from BF16."""
    path = folder / f"{form}.gguf"
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    if form in ("BF16", "NVFP4"):
        # Imported only now, so that --help needs no package.
        importlib.import_module("benchmarks.common.gguf_files").write_gguf(model, unfinished)
    else:
        quantize(gguf_file("BF16", model, folder), unfinished, form)
    return unfinished.rename(path)


def llama_entrant(form: str, process: LlamaProcess, path: Path, ids: list[int], our_logits: Tensor) -> Entrant:
    call = partial(process.call, path)
    similarity = torch.cosine_similarity(call(LlamaPeer.prefill, ids), our_logits, dim=0).item()
    if not similarity > MIN_SIMILARITY:
        raise SystemExit(f"llama.cpp's {form} is another model: its logits have a cosine of {similarity:.2f} to ours.")
    time_prefill = partial(call, LlamaPeer.time_prefill, ids)
    return Entrant(form, "llama.cpp", time_prefill, partial(call, LlamaPeer.time_step, ids[:STEPS]))


def timed_rows(entrants: list[Entrant], our_bytes: int, repeats: int) -> list[Row]:
    """Everything alternates, so that a change in the machine's speed affects all."""
    reader = MemoryReader()
    prefill_rounds = []
    step_rounds = []
    for _ in range(repeats):
        prefill_rounds.append([entrant.time_prefill() for entrant in entrants])
        step_rounds.append([our_bytes / reader.bytes_a_second(), *(entrant.time_step() for entrant in entrants)])
    reading, *steps = medians(step_rounds)

    rows = []
    for entrant, prefill, step in zip(entrants, medians(prefill_rounds), steps, strict=True):
        share = "" if rows else f"{reading / step:.0%}"
        rows.append([entrant.weights, entrant.program, f"{PROMPT / prefill:.0f}", f"{1 / step:.1f}", share])
    limit = f"Reading {our_bytes / 1e9:.2f} GB at {our_bytes / reading / 1e9:.1f} GB/s"
    return [*rows, [entrants[0].weights, limit, "", f"{1 / reading:.1f}", ""]]
