"""A training step on the full-width slice beside transformers' `nemotron_h`, and the loss beside the plain one.

python benchmarks/training.py [--device cpu] [--tokens 512]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from decoding import random_ids
from measure import clock, describe, in_new_process, median_seconds, peak_bytes
from peers import language_peer

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.ops.cross_entropy import summed_loss_without_logits

LOSS_TOKENS = 4096


def kept_for_backward(model: Any, forward: Callable[[], torch.Tensor]) -> int:
    """The bytes of every tensor that autograd saves, apart from the weights."""
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def compare_steps(device: torch.device, dtype: torch.dtype, tokens: int) -> None:
    with device:
        ours = NemotronHForCausalLM._from_config(
            NemotronHConfig(vocab_size=8192, hybrid_override_pattern="M-M*-"), dtype=dtype
        )
    models, ids = (
        {"this model": ours.train(), "transformers": language_peer(ours).train()},
        random_ids(1, tokens, device),
    )

    def forward(model: Any) -> torch.Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    def step(model: Any) -> None:
        forward(model).backward()
        model.zero_grad()

    times = median_seconds([partial(step, model) for model in models.values()], device, repeats=3)
    print(f"| Forward and backward, {tokens:,} tokens | Time | Activations |\n|---|---|---|")
    for (name, model), seconds in zip(models.items(), times, strict=True):
        print(f"| {name} | {seconds:.3g} s | {kept_for_backward(model, partial(forward, model)) / 1e9:.2f} GB |")


def measure_loss(is_plain: bool, device: torch.device, dtype: torch.dtype) -> tuple[float, int, float]:
    """The time, the peak memory beyond the head, its input and their gradients, and the loss."""
    torch.manual_seed(0)
    config = NemotronHConfig()
    head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False, device=device, dtype=dtype)
    hidden = torch.randn(LOSS_TOKENS, config.hidden_size, device=device, dtype=dtype, requires_grad=True)
    targets = torch.randint(config.vocab_size, (LOSS_TOKENS,), device=device)
    before, start = peak_bytes(device), clock(device)
    if is_plain:
        loss = F.cross_entropy(head(hidden).float(), targets)
    else:
        loss = summed_loss_without_logits(head, hidden, targets) / LOSS_TOKENS
    loss.backward()
    return clock(device) - start, peak_bytes(device) - before - head.weight.nbytes - hidden.nbytes, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float32
    print(f"{dtype}; {describe(args.device)}\n")
    print(f"| Loss and backward, {LOSS_TOKENS:,} tokens | Time | Extra memory | Loss |\n|---|---|---|---|")
    for name, is_plain in (("this model", False), ("plain", True)):
        seconds, extra, loss = in_new_process(measure_loss, is_plain, args.device, dtype)
        print(f"| {name} | {seconds:.3g} s | {extra / 1e9:.2f} GB | {loss:.5f} |")
    print()
    compare_steps(args.device, dtype, args.tokens)


if __name__ == "__main__":
    main()
