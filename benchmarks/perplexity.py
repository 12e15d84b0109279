"""What rounding the activations to 8 bits costs: the perplexity of a small public language model, quantised to NVFP4.

The text is Python's language reference, as it comes with the interpreter, unless --text names a file.
"""

import argparse
import math
import os
import platform
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.measure import CPU, describe
from benchmarks.common.packed_layers import packed_copy
from benchmarks.common.report import markdown_table
from nemotron_h_vl.ops import native_library
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.ops.native_library import has_kernels, why_missing
from nemotron_h_vl.ops.packed_native import EXACT_VARIABLE

WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=24, help=f"of {WINDOW} tokens, spread evenly over the text")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    if not has_kernels():
        raise SystemExit(f"There are no CPU kernels to measure. {why_missing()}")
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    windows = choose_windows(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids, args.windows)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    packed = packed_copy(model, "NVFP4")

    plain = window_losses(model, windows)
    with mock.patch.dict(os.environ, {EXACT_VARIABLE: "1"}):
        exact = window_losses(packed, windows)
    # AMX would multiply a whole window exactly, and hide what the rounding does to a step of decoding.
    with mock.patch.dict(os.environ, {EXACT_VARIABLE: "0"}), mock.patch.object(native_library, "AMX_LIBRARY", None):
        rounded = window_losses(packed, windows)

    rows = [
        ["BF16", "exact", perplexity(plain), ""],
        ["NVFP4", "exact", perplexity(exact), change(plain, exact)],
        ["NVFP4", "8 bits", perplexity(rounded), change(exact, rounded)],
    ]
    source = args.text or f"the language reference of Python {platform.python_version()}"
    print(f"{args.model} on {windows.numel()} tokens of {source}; {describe(CPU)}\n")
    print(markdown_table(["Weights", "Activations", "Perplexity", "Change from the row above"], rows))


def choose_windows(ids: list[int], count: int) -> Tensor:
    available = len(ids) // WINDOW
    if not 2 <= count <= available:
        raise SystemExit(f"--windows is {count}, but must be at least 2, and the text has only {available}.")
    windows = torch.tensor(ids[: available * WINDOW]).view(available, WINDOW)
    return windows[:: available // count][:count]


def window_losses(model: nn.Module, windows: Tensor) -> Tensor:
    losses = []
    for ids in windows:
        with fast_products(model.get_input_embeddings()(ids)):
            logits = model(ids[None]).logits[0]
        losses.append(F.cross_entropy(logits[:-1].float(), ids[1:]))
    return torch.stack(losses).double()


def perplexity(losses: Tensor) -> str:
    return f"{losses.mean().exp():.3f}"


def change(before: Tensor, after: Tensor) -> str:
    """With its standard error over the windows."""
    differences = after - before
    ratio = differences.mean().exp()
    return f"{ratio - 1:+.2%} ± {ratio * differences.std() / math.sqrt(len(differences)):.2%}"
