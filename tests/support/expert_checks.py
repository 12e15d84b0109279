"""Hold the routed experts' kernels to float64. `packed_checks` calls this, so that both share its processes."""

import re

import torch
from support import triton_without_gpu
from support.convolution_checks import trace
from support.modelopt_exports import quantize

from nemotron_h_vl.ops import experts_cuda
from nemotron_h_vl.ops.expert_tables import ExpertTable, Matrix, make_table
from nemotron_h_vl.ops.experts_triton import mix, route

FORMATS = ("plain", "FP8", "NVFP4")
NANO_OMNI = (128, 6, 2688, 1856)  # experts, those chosen, and an expert's outer and inner widths


def draw_matrices(matrix_format, count, rows, columns, dtype, device):
    """Matrices of unlike sizes, and their values."""
    matrices, values = [], []
    for index in range(count):
        plain = (torch.randn(rows, columns) * (1 + index / 4) / columns**0.5).to(dtype)
        tensors, decoded = (
            ({"weight": plain}, plain) if matrix_format == "plain" else quantize(plain.float(), matrix_format)
        )
        matrices.append(Matrix(*(tensor.to(device) for tensor in tensors.values())))
        values.append(decoded.double())
    return matrices, torch.stack(values)


def mixing_error(matrix_format, dtype, tokens, device):
    """The widths are off the tiles' edges. 35 tokens are two tiles, in which many tokens share an expert."""
    up, up_values = draw_matrices(matrix_format, 5, 48, 272, dtype, device)
    down, down_values = draw_matrices(matrix_format, 5, 24, 48, dtype, device)
    x, weights = torch.randn(tokens, 272).to(dtype), torch.rand(tokens, 3)
    chosen = torch.rand(tokens, 5).argsort(1)[:, :3].contiguous()
    inner = torch.einsum("tc,tkrc->tkr", x.double(), up_values[chosen]).relu().square()
    want = torch.einsum("tkc,tkrc,tk->tr", inner, down_values[chosen], weights.double())
    got = mix(x.to(device), chosen.int().to(device), weights.to(device), make_table(up), make_table(down)).cpu()
    return ((got - want).norm(dim=1) / want.norm(dim=1)).max().item() / (2 * torch.finfo(dtype).eps)


def routing_error(normalizes, device):
    x, gate = torch.randn(3, 40).bfloat16(), torch.randn(12, 40).bfloat16() / 6
    x[2, 0], bias = torch.nan, 30 + 0.2 * torch.randn(12)
    chosen, weights = (each.cpu() for each in route(x.to(device), gate.to(device), bias.to(device), 5, normalizes, 2.5))
    assert len(set(chosen[2].tolist()) & set(range(12))) == 5  # even for a NaN, as they become addresses

    scores = (x[:2].double() @ gate.double().T).sigmoid()
    assert chosen[:2].tolist() == (scores + bias).topk(5).indices.tolist() != scores.topk(5).indices.tolist()
    want = scores.gather(1, chosen[:2].long())
    want *= 2.5 / (want.sum(1, keepdim=True) if normalizes else 1)
    return (weights[:2] - want).abs().max().item() / 1e-5


def all_errors(device):
    """At most 1 passes."""
    torch.manual_seed(0)
    errors = {f"routing, {normalizes}": routing_error(normalizes, device) for normalizes in (False, True)}
    for matrix_format in FORMATS:
        errors[f"{matrix_format}, one token"] = mixing_error(matrix_format, torch.bfloat16, 1, device)
        errors[f"{matrix_format}, many"] = mixing_error(
            matrix_format, torch.float16, 35 if matrix_format == "plain" else 4, device
        )
    assert experts_cuda.find_obstacle(torch.device(device), torch.bfloat16, "NVFP4") is None
    return errors


def empty_table(matrix_format, experts, rows):
    with torch.device("meta"):
        addresses = torch.empty(experts, dtype=torch.long)
        factors = None if matrix_format == "plain" else torch.empty(experts)
    return ExpertTable(matrix_format, rows, addresses, addresses if matrix_format == "NVFP4" else None, factors)


def step(x, gate, bias, up, down):
    return mix(x, *route(x, gate, bias, NANO_OMNI[1], True, 2.5), up, down)


def empty_inputs(matrix_format):
    experts, _, width, inner = NANO_OMNI
    with torch.device("meta"):
        router = (torch.empty(1, width).bfloat16(), torch.empty(experts, width).bfloat16(), torch.empty(experts))
    return *router, empty_table(matrix_format, experts, inner), empty_table(matrix_format, experts, width)


def compile_nano_omni(matrix_format):
    """The up projection's and the down projection's kernels, for an H100."""
    launches = triton_without_gpu.compile_for(90)
    step(*empty_inputs(matrix_format))
    products = [kernel for _, kernel in launches[-2:]]
    ptx = "".join(kernel.asm["ptx"] for kernel in products)
    return {
        "fits thrice in an SM": max(kernel.metadata.shared for kernel in products) < 2**16,
        "uses tensor cores": "mma.sync" in ptx,
        "loads single numbers": bool(re.search(r"ld\.global\S*\.[bu](8|16)", ptx)),
    }


def traced_writes():
    return trace(step, *empty_inputs("NVFP4"))
