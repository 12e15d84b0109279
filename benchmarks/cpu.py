"""The slice `M-M*-` and the vision encoder in bfloat16 on a CPU, beside transformers and a limit.

The limit of decoding is the measured speed of reading memory. That of the others is torch's matrix products alone.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from transformers import CompileConfig, PreTrainedModel

from benchmarks.common.generation import time_copying, time_streamed_step
from benchmarks.common.inputs import random_ids
from benchmarks.common.measure import CPU, describe, median_seconds, medians, seconds_of
from benchmarks.common.memory_speed import MemoryReader, bytes_of_a_step
from benchmarks.common.models import NARROW_LAYERS, SLICE, random_language_model
from benchmarks.common.peers import language_peer, vision_peer
from benchmarks.common.products import attention_call, products_of
from benchmarks.common.report import markdown_table, write_to_docs
from nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.ops.linear_cpu import has_matrix_unit
from nemotron_h_vl.radio.modeling_radio import RADIOModel

PROMPT = 512
STEPS = 16
REPEATS = 3
HEADER = ["", "This model", "transformers", "Limit", "Share of the limit"]
Row = list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    rows = [*slice_rows(), vision_row(), *overhead_rows()]
    text = f"{describe(CPU)}.\n\n{markdown_table(HEADER, rows)}"
    print(text)
    if args.write:
        name = "cpu with a bfloat16 unit" if has_matrix_unit(torch.bfloat16) else "cpu without a bfloat16 unit"
        write_to_docs(name, text)


def slice_rows() -> list[Row]:
    model = random_language_model(CPU, torch.bfloat16, hybrid_override_pattern=SLICE)
    peer = language_peer(model)
    return [prefill_row(model, peer), decoding_row(model, peer), copying_row(model)]


def prefill_row(model: NemotronHForCausalLM, peer: PreTrainedModel) -> Row:
    ids = random_ids(1, PROMPT, CPU)
    prefill = partial(model.generate, ids, max_new_tokens=1)
    attention = attention_call(*head_sizes(model), queries=PROMPT, keys=PROMPT, is_causal=True)
    products = products_of(model, prefill, [attention])
    ours, products_alone = median_seconds([prefill, products], CPU, REPEATS)
    theirs = time_peer(partial(peer.generate, ids, max_new_tokens=1))
    return rates(f"Prefill of {PROMPT}, tokens/s", PROMPT, ours, theirs, products_alone)


def decoding_row(model: NemotronHForCausalLM, peer: PreTrainedModel) -> Row:
    ids = random_ids(1, 2, CPU)
    reader = MemoryReader()
    rounds = []
    for _ in range(REPEATS):
        ours = time_streamed_step(model, STEPS, input_ids=ids)
        theirs = time_streamed_step(peer, STEPS, input_ids=ids)
        reading = bytes_of_a_step(model) / reader.bytes_a_second()
        rounds.append([ours, theirs, reading])
    return rates("Decoding, tokens/s", 1, *medians(rounds))


def copying_row(model: NemotronHForCausalLM) -> Row:
    plain = time_copying(model, 100)
    lookup = time_copying(model, 100, prompt_lookup_num_tokens=10)
    return ["Copying, with lookup of 10, tokens/s", f"{1 / lookup:.3g} ({plain / lookup:.1f} times plain)", "", "", ""]


def vision_row() -> Row:
    config = NemotronH_Nano_VL_V2_Config().vision_config
    encoder = RADIOModel._from_config(config, dtype=torch.bfloat16).eval()
    tile = torch.randn(1, 3, 512, 512, dtype=torch.bfloat16)
    theirs = time_peer(partial(vision_peer(encoder), tile))

    width, depth, heads, _ = config.sizes
    tokens = 1024 + config.num_prefix_tokens
    attention = attention_call(heads, heads, width // heads, queries=tokens, keys=tokens, is_causal=False)
    encode = partial(encoder, tile)
    products = products_of(encoder, encode, [attention] * depth)
    ours, products_alone = median_seconds([encode, products], CPU, REPEATS)
    return rates("The vision encoder, tiles a minute", 60, ours, theirs, products_alone)


def overhead_rows() -> list[Row]:
    """Layers so narrow that a step is all Python and dispatch."""
    model = random_language_model(CPU, torch.float32, **NARROW_LAYERS)
    peer = language_peer(model)
    time_step = partial(time_streamed_step, steps=64, input_ids=random_ids(1, 32, CPU))
    compiling = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    rounds = []
    for _ in range(1 + REPEATS):
        rounds.append([time_step(model), time_step(model, **compiling), time_step(peer)])
    eager, compiled, theirs = medians(rounds[1:])  # the first round compiles

    def row(name: str, ours: float) -> Row:
        return [name, f"{ours * 1e3:.1f} ({ours / theirs:.2f} of theirs)", f"{theirs * 1e3:.1f}", "", ""]

    return [row("62 narrow layers, ms a token", eager), row("The same, compiled", compiled)]


def head_sizes(model: NemotronHForCausalLM) -> tuple[int, int, int]:
    config = model.config
    return config.num_attention_heads, config.num_key_value_heads, config.head_dim


def time_peer(function: Callable[[], object]) -> float:
    """Only once where bfloat16 is emulated, since a run then takes minutes."""
    if has_matrix_unit(torch.bfloat16):
        return median_seconds([function], CPU, REPEATS)[0]
    return seconds_of(function, CPU)


def rates(name: str, count: int, ours: float, theirs: float, limit: float) -> Row:
    """From the seconds that each took for `count` things."""
    cells = [f"{count / seconds:.3g}" for seconds in (ours, theirs, limit)]
    return [name, *cells, f"{limit / ours:.0%}"]
