"""One Mamba layer's scan at the 12B shapes, beside transformers' own torch code.

python benchmarks/scan.py [--tokens 2048] [--dtype float32] [--device cpu]
"""

import argparse
import inspect
from functools import partial
from typing import Any

import torch
from measure import describe, in_new_process, median_seconds, peak_bytes
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

from nemotron_h_vl.ops import mamba_torch
from nemotron_h_vl.ops.mamba_backends import select_ops

HEADS, HEAD_DIM, GROUPS, STATE, CHUNK = 128, 80, 8, 128, 128


def transformers_scan(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, state: Any, chunk_size: int) -> Any:
    torch_code = inspect.unwrap(mamba2_chunk_scan)  # the wrapper would use mamba-ssm where it is installed
    return torch_code(x, dt, A, B, C, chunk_size, D=D, initial_states=state, return_final_states=True)


def kernel_scan(*inputs: Any) -> Any:
    return select_ops("cuda", "cuda").scan(*inputs)


SCANS = {"transformers": transformers_scan, "torch back end": mamba_torch.scan, "CUDA back end": kernel_scan}


def make_inputs(tokens: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    torch.manual_seed(0)
    with device:
        x = torch.randn(1, tokens, HEADS, HEAD_DIM, dtype=dtype)
        B, C = torch.randn(2, 1, tokens, GROUPS, STATE, dtype=dtype)
        # Time steps and decay rates in the ranges that training starts from.
        dt, A = torch.empty(1, tokens, HEADS).uniform_(0.001, 0.1), -torch.empty(HEADS).uniform_(1, 16)
        return x, dt, A, B, C, torch.randn(HEADS), torch.randn(1, HEADS, HEAD_DIM, STATE), CHUNK


@torch.no_grad()
def first_run(name: str, tokens: int, dtype: torch.dtype, device: torch.device) -> tuple[int, list[float]]:
    """The memory taken beyond the inputs (the output included), and the last position's output."""
    inputs = make_inputs(tokens, dtype, device)
    if device.type == "cuda":  # keep the autotuner's scratch memory out of the peak
        SCANS[name](*inputs)
        torch.cuda.reset_peak_memory_stats()
    before = peak_bytes(device)
    last = SCANS[name](*inputs)[0][0, -1].flatten().tolist()
    return peak_bytes(device) - before, last


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()

    names, sizes = (
        list(SCANS)[: 3 if args.device.type == "cuda" else 2],
        (args.tokens, getattr(torch, args.dtype), args.device),
    )
    first_runs = [in_new_process(first_run, name, *sizes) for name in names]
    inputs = make_inputs(*sizes)
    times = median_seconds([partial(SCANS[name], *inputs) for name in names], args.device, repeats=11)

    print(f"{args.tokens} tokens, {args.dtype}; {describe(args.device)}\n")
    print("| Scan | Time | Speed-up | Extra memory | Share | Difference |\n|---|---|---|---|---|---|")
    peer_seconds, (peer_extra, peer_output) = times[0], first_runs[0]
    for name, seconds, (extra, output) in zip(names, times, first_runs, strict=True):
        difference = max(abs(a - b) for a, b in zip(output, peer_output, strict=True)) / max(map(abs, peer_output))
        print(
            f"| {name} | {seconds * 1e3:.2f} ms | {peer_seconds / seconds:.1f} | {extra / 1e6:.0f} MB "
            f"| {extra / peer_extra:.0%} | {difference:.0e} |"
        )


if __name__ == "__main__":
    main()
