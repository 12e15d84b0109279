"""One Mamba layer's scan at the 12B shapes, beside transformers' own torch code."""

import argparse
import inspect
from functools import partial

import torch
from torch import Tensor
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

from benchmarks.common.measure import describe, in_new_process, median_seconds, peak_bytes, reset_peak
from benchmarks.common.report import markdown_table
from benchmarks.common.scan_inputs import ScanInputs, scan_inputs
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.ops import mamba_torch
from nemotron_h_vl.ops.mamba_backends import select_ops


def transformers_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    torch_code = inspect.unwrap(mamba2_chunk_scan)  # the wrapper would use mamba-ssm where it is installed
    x, dt, A, B, C, D, state, chunk_size = inputs
    return torch_code(x, dt, A, B, C, chunk_size, D=D, initial_states=state, return_final_states=True)


def torch_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    return mamba_torch.scan(*inputs)


def kernel_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    return select_ops("cuda", "cuda").scan(*inputs)


SCANS = {"transformers": transformers_scan, "torch back end": torch_scan, "CUDA back end": kernel_scan}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", type=torch.device, default="cpu")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    names = list(SCANS)
    if args.device.type != "cuda":
        names.remove("CUDA back end")
    first_runs = [in_new_process(first_run, name, args) for name in names]
    inputs = make_inputs(args)
    times = median_seconds([partial(SCANS[name], inputs) for name in names], args.device, repeats=11)

    peer_seconds = times[0]
    peer_memory, peer_output = first_runs[0]
    rows = []
    for name, seconds, (memory, output) in zip(names, times, first_runs, strict=True):
        largest_error = max(abs(ours - theirs) for ours, theirs in zip(output, peer_output, strict=True))
        difference = largest_error / max(map(abs, peer_output))
        speed = [f"{seconds * 1e3:.2f} ms", f"{peer_seconds / seconds:.1f}"]
        size = [f"{memory / 1e6:.0f} MB", f"{memory / peer_memory:.0%}"]
        rows.append([name, *speed, *size, f"{difference:.0e}"])
    print(f"{args.tokens} tokens, {args.dtype}; {describe(args.device)}\n")
    print(markdown_table(["Scan", "Time", "Speed-up", "Extra memory", "Share", "Difference"], rows))


def make_inputs(args: argparse.Namespace) -> ScanInputs:
    return scan_inputs(NemotronHConfig(), args.tokens, getattr(torch, args.dtype), args.device)


@torch.no_grad()
def first_run(name: str, args: argparse.Namespace) -> tuple[int, list[float]]:
    """The memory taken beyond the inputs (the output included), and the last position's output."""
    inputs = make_inputs(args)
    if args.device.type == "cuda":  # keep the autotuner's scratch memory out of the peak
        SCANS[name](inputs)
        reset_peak(args.device)
    before = peak_bytes(args.device)
    output, _ = SCANS[name](inputs)
    return peak_bytes(args.device) - before, output[0, -1].flatten().tolist()
