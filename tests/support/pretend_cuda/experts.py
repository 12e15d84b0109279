"""Stand-ins for the routed experts' Triton kernels. Like those, they find each matrix by its address."""

import ctypes

import torch
from torch import Tensor

from nemotron_h_vl.ops.packed_torch import product

FP8 = torch.float8_e4m3fn


def route(x, gate, bias, count, normalizes, factor):
    scores = (x.float() @ gate.float().T).sigmoid()
    chosen = (scores + bias).topk(count).indices
    weights = scores.gather(1, chosen)
    return chosen, factor * weights / (weights.sum(1, keepdim=True) if normalizes else 1)


def mix(x, chosen, weights, up, down):
    inner = multiply(x[:, None].expand(-1, chosen.shape[1], -1), chosen, *up).relu().square()
    return (multiply(inner, chosen, *down) * weights[..., None]).sum(1).to(x.dtype)


def tensor_at(address, dtype, rows, columns):
    memory = (ctypes.c_char * (rows * columns * dtype.itemsize)).from_address(int(address))
    return torch.frombuffer(memory, dtype=dtype).view(rows, columns)


@torch.library.custom_op("pretend_cuda::multiply_by_experts", mutates_args=())
def multiply(
    x: Tensor,
    chosen: Tensor,
    matrix_format: str,
    rows: int,
    addresses: Tensor,
    scale_addresses: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """An operator, so that a pretend graph records it as one launch. Plain and NVFP4 matrices only."""
    columns, outputs = x.shape[2], []
    for vector, expert in zip(x.flatten(0, 1), chosen.flatten(), strict=True):
        if matrix_format == "plain":
            outputs.append(tensor_at(addresses[expert], x.dtype, rows, columns) @ vector)
        else:
            codes = tensor_at(addresses[expert], torch.uint8, rows, columns // 2)
            scales = tensor_at(scale_addresses[expert], FP8, rows, columns // 16)
            outputs.append(product(vector, codes, scales, factors[expert]))
    return torch.stack(outputs).view(*chosen.shape, rows)
