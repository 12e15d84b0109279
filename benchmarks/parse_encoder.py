"""Where Parse's vision encoder spends its time on an A4 page on a CPU, beside what its arithmetic needs.

The layers are all alike, so a few are timed, and the page's time is scaled from them. The CPU's peak is measured in
two ways between the runs: by multiplying numbers that stay in registers, and by torch's best large matrix product.
"""

import argparse
import statistics
import time
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.common.inputs import A4
from benchmarks.common.measure import CPU, describe, seconds_of
from nemotron_h_vl import NemotronParseConfig
from nemotron_h_vl.ops.linear_cpu import fast_products, float32_linear
from nemotron_h_vl.ops.native_library import call_kernel, has_kernel, why_missing
from nemotron_h_vl.parse.image_processing_nemotron_parse import PATCH, WIDTH_STEP
from nemotron_h_vl.radio.modeling_radio import RadioBlock

MATRIX_SIZE = 2048
MULTIPLY_ADDS_A_TASK = 2**29
TASKS_A_THREAD = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=9, help="to time; default: %(default)s")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    if not has_kernel("multiply_in_registers"):
        raise SystemExit(f"Measuring the peak needs the CPU kernels. {why_missing()}")
    config = NemotronParseConfig().encoder
    config._attn_implementation = "sdpa"
    width, depth, _, _ = config.sizes
    columns = -(-A4[0] // WIDTH_STEP) * WIDTH_STEP // PATCH
    tokens = config.num_prefix_tokens + columns * -(-A4[1] // PATCH)
    layer = RadioBlock(config).to(getattr(torch, args.dtype)).eval()
    x = torch.randn(1, tokens, width, dtype=getattr(torch, args.dtype))
    weights = sum(module.weight.numel() for module in layer.modules() if isinstance(module, nn.Linear))
    operations = {"linear layers": 2 * tokens * weights, "attention": 4 * tokens**2 * width}

    rounds = []
    for _ in range(args.layers):
        peaks = {"in registers": _rate_in_registers(), "of torch's best product": _rate_of_best_product()}
        rounds.append((_profile(layer, x), peaks))

    print(f"{args.dtype}; {describe(CPU)}; {tokens:,} positions")
    for part in rounds[0][0]:
        seconds = statistics.median(times[part] for times, _ in rounds)
        rate = f"{operations[part] / seconds / 1e9:6.0f} GFLOP/s" if part in operations else ""
        print(f"{part:14}{depth * seconds:6.1f} s a page{rate}")
    print(f"{'all':14}{depth * statistics.median(times.total() for times, _ in rounds):6.1f} s a page")
    arithmetic = sum(operations.values())
    for name in rounds[0][1]:
        peak = statistics.median(peaks[name] for _, peaks in rounds)
        ratio = statistics.median(times.total() * peaks[name] / arithmetic for times, peaks in rounds)
        print(f"float32 peak {name}: {peak / 1e9:.0f} GFLOP/s. The encoder takes {ratio:.2f} times its arithmetic")


def _profile(layer: RadioBlock, x: torch.Tensor) -> Counter[str]:
    """The seconds of each part. Attention is what its module does beside its two linear layers."""
    spent: Counter[nn.Module] = Counter()
    hooks = []
    for module in layer.modules():
        hooks.append(module.register_forward_pre_hook(lambda module, _: spent.subtract({module: time.perf_counter()})))
        hooks.append(module.register_forward_hook(lambda module, *_: spent.update({module: time.perf_counter()})))
    with fast_products(x):
        layer(x)
    for hook in hooks:
        hook.remove()
    linear = sum(seconds for module, seconds in spent.items() if isinstance(module, nn.Linear))
    attention = spent[layer.attn] - spent[layer.attn.qkv] - spent[layer.attn.proj]
    return Counter({"linear layers": linear, "attention": attention, "the rest": spent[layer] - linear - attention})


def _rate_in_registers() -> float:
    tasks = TASKS_A_THREAD * torch.get_num_threads()
    numbers = torch.full((tasks,), 0.5)
    seconds = seconds_of(lambda: call_kernel("multiply_in_registers", numbers, tasks, MULTIPLY_ADDS_A_TASK), CPU)
    return 2 * tasks * MULTIPLY_ADDS_A_TASK / seconds


def _rate_of_best_product() -> float:
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
    products = [partial(linear, matrix, matrix) for linear in (F.linear, float32_linear)]
    return 2 * MATRIX_SIZE**3 / min(seconds_of(product, CPU) for product in products * 2)
