"""Hold the Triton convolution to `conv1d` in float64. The GPU tests call this; without a GPU it runs as a script.

python -m support.convolution_checks {interpret,compile}
"""

import json
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import triton_without_gpu

from nemotron_h_vl.ops.convolution_triton import convolve, convolve_step

CHANNELS_12B = 12288
INNER_12B = 10240
PROJECTION_12B = 22656


@dataclass
class Case:
    """The sizes cross the edges of tiles, unless a case says otherwise."""

    length: int = 69
    channels: int = 21
    taps: int = 4
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = None
    has_bias: bool = True
    is_strided: bool = False


CASES = {
    "several tiles of channels": Case(channels=150),
    "shorter than the history": Case(length=2),
    "one position and channel": Case(length=1, channels=1),
    "one tap": Case(taps=1),
    "five taps and no bias": Case(taps=5, has_bias=False),
    "history longer than a tile": Case(taps=67),
    "no adjacent values": Case(is_strided=True),
    "bfloat16": Case(dtype=torch.bfloat16, channels=128),
    "float16": Case(dtype=torch.float16),
    "autocast": Case(dtype=torch.bfloat16, weight_dtype=torch.float32),
}


def among_nans(shape, dtype, device, is_strided):
    """Random values, as a view into a larger tensor whose other values would spoil any result."""
    spacing = 2 if is_strided else 1
    whole = torch.full([spacing * size + 16 for size in shape], torch.nan, dtype=dtype, device=device)
    if is_strided:  # the first axis becomes the nearest in memory
        axes = list(reversed(range(len(shape))))
        whole = whole.permute(axes).contiguous().permute(axes)
    view = whole[tuple(slice(8, 8 + spacing * size, spacing) for size in shape)]
    return view.copy_(torch.randn(shape))


def make_inputs(case, device):
    torch.manual_seed(0)
    weight_dtype = case.weight_dtype or case.dtype
    x = among_nans((2, case.length, case.channels), case.dtype, device, case.is_strided)
    weight = among_nans((case.channels, case.taps), weight_dtype, device, case.is_strided)
    bias = among_nans((case.channels,), weight_dtype, device, case.is_strided) if case.has_bias else None
    history = among_nans((2, case.taps - 1, case.channels), case.dtype, device, case.is_strided)
    return x, weight, bias, history


def exact(x, weight, bias, history):
    inputs = torch.cat([history, x], dim=1).double()
    bias = None if bias is None else bias.double()
    return F.silu(F.conv1d(inputs.mT, weight.double()[:, None], bias, groups=len(weight))).mT


def error(got, want):
    """As a share of what float32 sums and one rounding to the dtype of the result allow. NaN if any value is."""
    allowed = want.abs() * torch.finfo(got.dtype).eps / 2 + 1e-5
    return ((got - want).abs() / allowed).max().item()


def prefill_error(case, device):
    inputs = make_inputs(case, device)
    y = convolve(*inputs)
    assert y.dtype == case.dtype
    return error(y, exact(*inputs))


def steps_error(case, device):
    x, weight, bias, history = make_inputs(case, device)
    x = x[:, :5]
    want = exact(x, weight, bias, history)
    want_history = torch.cat([history, x], dim=1)[:, x.shape[1] :]
    surroundings = history._base.isnan()
    y = torch.stack([convolve_step(each, weight, bias, history) for each in x.unbind(1)], dim=1)
    assert y.dtype == case.dtype
    assert torch.equal(history, want_history)
    assert torch.equal(history._base.isnan(), surroundings)
    return error(y, want)


def packed_error(device):
    """Samples that are shorter than the convolution, and that begin at the edge of a tile or just before it."""
    x, weight, bias, history = make_inputs(Case(length=72, is_strided=True), device)
    history.zero_()
    sizes_by_row = [[1, 2, 61, 8], [62, 1, 9]]
    samples = []
    want = []
    for row, sizes in enumerate(sizes_by_row):
        samples.append(torch.repeat_interleave(torch.tensor(sizes)))
        alone = [exact(part, weight, bias, history[:1]) for part in x[row, None].split(sizes, dim=1)]
        want.append(torch.cat(alone, dim=1))
    y = convolve(x, weight, bias, history, torch.stack(samples).to(device, torch.int32))
    return error(y, torch.cat(want))


def far_apart_error(device):
    """Strides that fit in 32 bits, and offsets that do not. A CPU backs only the few pages that are touched."""
    torch.manual_seed(0)
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    weight = torch.randn(3, 4).to(memory)
    errors = []
    for strides in ((2**30, 3, 1), (3, 2**30, 1), (3, 1, 2**30)):
        x = memory.as_strided((3, 3, 3), strides).copy_(torch.randn(3, 3, 3))
        history = memory.as_strided((3, 3, 3), strides, 32).copy_(torch.randn(3, 3, 3))
        want = exact(x, weight, None, history)
        errors.append(error(convolve(x, weight, None, history), want))
        errors.append(error(convolve_step(x[:, 0], weight, None, history), want[:, 0]))
    return torch.tensor(errors).max().item()


def all_errors(device):
    errors = {"packed": packed_error(device), "far apart": far_apart_error(device)}
    for name, case in CASES.items():
        errors[f"prefill, {name}"] = prefill_error(case, device)
        errors[f"steps, {name}"] = steps_error(case, device)
    return errors


def inputs_12b(batch, length, device):
    """As the layer has them: x is a view into the projection."""
    options = {"dtype": torch.bfloat16, "device": device}
    x = torch.randn(batch, length, PROJECTION_12B, **options)[..., INNER_12B : INNER_12B + CHANNELS_12B]
    weight = torch.randn(CHANNELS_12B, 4, **options)
    bias = torch.randn(CHANNELS_12B, **options)
    history = torch.randn(batch, 3, CHANNELS_12B, **options)
    return x, weight, bias, history


def compile_12b(capability):
    """Three calls for each of several sizes. Says what was launched, and how x is read and y written."""
    launches = triton_without_gpu.compile_for(capability)
    for batch, length in ((1, 3400), (1, 3456), (1, 1), (32, 17)):
        x, weight, bias, history = inputs_12b(batch, length, "meta")
        convolve(x, weight, bias, history)
        convolve(x, weight, bias, history, torch.empty(batch, length, dtype=torch.int32, device="meta"))
        convolve_step(x[:, 0], weight, bias, history)
    _, prefill = launches[0]
    prefill_ptx = prefill.asm["ptx"]
    return {
        "launches": len(launches),
        "compilations": len({kernel.hash for _, kernel in launches}),
        "moves 16 bytes at once": "ld.global.v4.b32" in prefill_ptx and "st.global.v4.b32" in prefill_ptx,
        "shared bytes": prefill.metadata.shared,
    }


def trace(function, *inputs):
    """With torch.compile, whole. Returns the arguments that it believes each Triton kernel to write."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    written = []

    def note_kernels(graph, _):
        for node in graph.graph.nodes:
            if "tensors_to_clone" in node.kwargs:
                written.append(sorted(node.kwargs["tensors_to_clone"]))
        return make_boxed_func(graph)

    torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=note_kernels))(*inputs)
    return written


def compile_and_trace():
    results = {f"sm_{capability}": compile_12b(capability) for capability in (80, 89, 90)}
    triton_without_gpu.let_torch_compile_trace()
    x, weight, bias, history = inputs_12b(2, 5, "meta")
    results["written by prefill"] = trace(convolve, x, weight, bias, history)
    results["written by a step"] = trace(convolve_step, x[:, 0], weight, bias, history)
    return results


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        triton_without_gpu.interpret()
        print(json.dumps(all_errors("cpu")))
    else:
        print(json.dumps(compile_and_trace()))
