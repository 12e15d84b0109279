"""Nano Omni's language layers on a CPU, beside transformers and the speed of reading the active weights.

NVFP4 is as in NVIDIA's export: the routed experts in NVFP4, and Mamba's and the shared experts' matrices in FP8. To fit
in 6 GB, the slice's expert layers have routers of their own, but one set of 128 experts among them.
"""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from benchmarks.common.generation import time_streamed_step
from benchmarks.common.inputs import random_ids
from benchmarks.common.measure import CPU, describe, medians, seconds_of
from benchmarks.common.memory_speed import MemoryReader, bytes_of_a_step
from benchmarks.common.models import NANO_OMNI_LAYERS, random_language_model
from benchmarks.common.packed_layers import as_in_nano_omni, packed_copy
from benchmarks.common.peers import language_peer
from benchmarks.common.report import markdown_table, write_to_docs
from nemotron_h_vl import NemotronHForCausalLM
from nemotron_h_vl.hybrid.expert_matrices import PROJECTIONS
from nemotron_h_vl.hybrid.experts import ExpertMixer, Router

SLICE = "MEMEM*EME"  # the kinds of layer in about the model's proportions
PROMPT = 256
STEPS = 16
PEERS_EXPERTS = "grouped_mm"  # "eager" is slower, and "batched_mm" copies each chosen expert for each token
HEADER = ["Weights", "Program", "Prefill of 256, tokens/s", "Decoding, tokens/s", "Share of the memory's speed"]
Row = list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")
    parser.add_argument("--repeats", type=int, default=5)


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    reader = MemoryReader(2**29)
    plain, stacks = random_slice()
    ours = {"BF16": plain, "NVFP4": packed_slice(plain)}
    entrants: dict[tuple[str, str], PreTrainedModel] = {(name, "This model"): model for name, model in ours.items()}
    entrants["BF16", "transformers"] = language_peer(plain, stacks, experts_implementation=PEERS_EXPERTS)

    text = f"{describe(CPU)}.\n\n{markdown_table(HEADER, timed_rows(entrants, ours, reader, args.repeats))}"
    print(text)
    if args.write:
        write_to_docs("cpu experts", text)


def random_slice() -> tuple[NemotronHForCausalLM, dict[str, Tensor]]:
    """The model, and each projection of its experts as one tensor, which is how transformers holds them."""
    sizes = NANO_OMNI_LAYERS | {"hybrid_override_pattern": SLICE, "n_routed_experts": 1, "num_experts_per_tok": 1}
    model = random_language_model(CPU, torch.bfloat16, **sizes)
    config = model.config
    config.update({name: NANO_OMNI_LAYERS[name] for name in ("n_routed_experts", "num_experts_per_tok")})
    with torch.device("meta"):
        experts = ExpertMixer(config).experts.eval()

    stacks = {}
    for name in PROJECTIONS:
        layers = [getattr(expert, name) for expert in experts]
        drawn = torch.randn(layers[0].weight.shape).mul_(config.initializer_range).bfloat16()
        stacks[name] = drawn.repeat(len(layers), 1, 1)  # copies take as long to read, and far less to make
        for layer, weight in zip(layers, stacks[name], strict=True):
            layer.weight = nn.Parameter(weight)
    for block in model.backbone.layers:
        if isinstance(block.mixer, ExpertMixer):
            block.mixer.experts = experts
            block.mixer.gate = Router(config).bfloat16()
            block.mixer.gate.reset_parameters()
    return model, stacks


def packed_slice(plain: NemotronHForCausalLM) -> nn.Module:
    packed = packed_copy(plain, lambda name: None if ".experts." in name else as_in_nano_omni(name))
    experts = next(module.experts for module in packed.modules() if isinstance(module, ExpertMixer))
    expert = packed_copy(experts[0], "NVFP4")
    for index in range(len(experts)):
        experts[index] = copy.deepcopy(expert)
    return packed


def timed_rows(
    entrants: dict[tuple[str, str], PreTrainedModel], ours: dict[str, nn.Module], reader: MemoryReader, repeats: int
) -> list[Row]:
    """Everything alternates, so that a change in the machine's speed affects all."""
    ids = random_ids(1, PROMPT, CPU)
    prefill_rounds = []
    step_rounds = []
    for _ in range(repeats):
        prefills = [partial(model.generate, ids, max_new_tokens=1) for model in entrants.values()]
        prefill_rounds.append([seconds_of(prefill, CPU) for prefill in prefills])
        steps = [time_streamed_step(model, STEPS, input_ids=ids[:, :2]) for model in entrants.values()]
        step_rounds.append([reader.bytes_a_second(), *steps])
    bandwidth, *steps = medians(step_rounds)

    sizes = {weights: bytes_of_a_step(model) for weights, model in ours.items()}
    rows = []
    for (weights, program), prefill, step in zip(entrants, medians(prefill_rounds), steps, strict=True):
        share = sizes[weights] / bandwidth / step
        rows.append([weights, program, f"{PROMPT / prefill:.0f}", f"{1 / step:.1f}", f"{share:.0%}"])
    for weights, size in sizes.items():
        reading = f"Reading {size / 1e9:.2f} GB at {bandwidth / 1e9:.1f} GB/s"
        rows.append([weights, reading, "", f"{bandwidth / size:.1f}", ""])
    return sorted(rows, key=lambda row: row[0])
