"""A training step on the full-width slice beside transformers' `nemotron_h`, and the loss beside the plain one."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common.inputs import random_ids
from benchmarks.common.measure import clock, describe, in_new_process, median_seconds, peak_bytes
from benchmarks.common.models import SLICE, random_language_model
from benchmarks.common.peers import language_peer
from benchmarks.common.report import markdown_table
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.ops.cross_entropy import summed_loss_without_logits

LOSS_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=512, help="for the training step")


def run(args: argparse.Namespace) -> None:
    dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float32
    print(f"{dtype}; {describe(args.device)}\n")
    print(compare_losses(args.device, dtype), end="\n\n", flush=True)
    print(compare_steps(args.device, dtype, args.tokens))


def compare_losses(device: torch.device, dtype: torch.dtype) -> str:
    rows = []
    for name, is_plain in (("this model", False), ("plain", True)):
        seconds, memory, loss = in_new_process(measure_loss, is_plain, device, dtype)
        rows.append([name, f"{seconds:.3g} s", f"{memory / 1e9:.2f} GB", f"{loss:.5f}"])
    return markdown_table([f"Loss and backward, {LOSS_TOKENS:,} tokens", "Time", "Extra memory", "Loss"], rows)


def measure_loss(is_plain: bool, device: torch.device, dtype: torch.dtype) -> tuple[float, int, float]:
    """The time, the peak memory beyond the head, its input and their gradients, and the loss."""
    torch.manual_seed(0)
    config = NemotronHConfig()
    head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, device=device, dtype=dtype)
    hidden = torch.randn(LOSS_TOKENS, config.hidden_size, device=device, dtype=dtype, requires_grad=True)
    targets = torch.randint(config.vocab_size, (LOSS_TOKENS,), device=device)
    before = peak_bytes(device)
    start = clock(device)
    if is_plain:
        loss = F.cross_entropy(head(hidden).float(), targets)
    else:
        loss = summed_loss_without_logits(head, hidden, targets) / LOSS_TOKENS
    loss.backward()
    seconds = clock(device) - start
    gradients = head.weight.nbytes + hidden.nbytes
    return seconds, peak_bytes(device) - before - gradients, loss.item()


def compare_steps(device: torch.device, dtype: torch.dtype, tokens: int) -> str:
    ours = random_language_model(device, dtype, hybrid_override_pattern=SLICE)
    models = {"this model": ours.train(), "transformers": language_peer(ours).train()}
    ids = random_ids(1, tokens, device)

    def forward(model: nn.Module) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    def step(model: nn.Module) -> None:
        forward(model).backward()
        model.zero_grad()

    times = median_seconds([partial(step, model) for model in models.values()], device, repeats=3)
    rows = []
    for (name, model), seconds in zip(models.items(), times, strict=True):
        activations = kept_for_backward(model, partial(forward, model))
        rows.append([name, f"{seconds:.3g} s", f"{activations / 1e9:.2f} GB"])
    return markdown_table([f"Forward and backward, {tokens:,} tokens", "Time", "Activations"], rows)


def kept_for_backward(model: nn.Module, forward: Callable[[], Tensor]) -> int:
    """The bytes of every tensor that autograd saves, apart from the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)
