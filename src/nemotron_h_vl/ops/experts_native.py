"""A router and its chosen experts for one token, in the CPU's native kernels.

An expert's products are short, and each one leaves the caches cold for the Python that follows it. Called as modules,
the experts spend as long between their products as in them.
"""

import ctypes
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.ops.expert_tables import Matrix
from nemotron_h_vl.ops.linear_cpu import MIN_WIDTH
from nemotron_h_vl.ops.native_library import PLAIN_TYPES, call_kernel, instead_of
from nemotron_h_vl.ops.packed_native import PackedMatrix, allows_rounding


class StoredMatrix(ctypes.Structure):
    """As in native/experts.h."""

    _fields_ = (
        ("format", ctypes.c_int64),
        ("codes", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("factor", ctypes.c_double),
    )


class Expert(ctypes.Structure):
    _fields_ = (("up", StoredMatrix), ("down", StoredMatrix), ("weight", ctypes.c_double))


def suits_kernels(x: Tensor) -> bool:
    """x is (tokens, width)."""
    is_one_token = x.is_cpu and len(x) == 1 and x.shape[1] >= MIN_WIDTH
    return is_one_token and x.dtype in PLAIN_TYPES and not torch.is_autocast_enabled("cpu")


def route_in_torch(
    x: Tensor, gate: Tensor, bias: Tensor, count: int, normalizes: bool, factor: float
) -> tuple[Tensor, Tensor]:
    """x (tokens, width) -> each token's experts, and their weights in float32: both (tokens, count)."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        scores = F.linear(x.to(dtype), gate.to(dtype)).sigmoid()
    chosen = (scores + bias).topk(count, sorted=False).indices
    weights = scores.gather(1, chosen)
    if normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * factor


@instead_of(route_in_torch)
def route(
    x: Tensor, gate: Tensor, bias: Tensor, count: int, normalizes: bool, factor: float
) -> tuple[Tensor, Tensor] | None:
    experts, width = gate.shape
    has_sizes = x.shape[1] == width and bias.shape == (experts,) and count <= experts
    if not (suits_kernels(x) and has_sizes and gate.dtype in PLAIN_TYPES and bias.dtype == torch.float32):
        return None
    chosen = x.new_empty(1, count, dtype=torch.long)
    weights = x.new_empty(1, count, dtype=torch.float32)
    router = (PLAIN_TYPES[gate.dtype], gate.contiguous(), bias.contiguous(), experts, width)
    rule = (count, int(normalizes), float(factor))
    call_kernel("route", *router, *rule, PLAIN_TYPES[x.dtype], x.contiguous(), chosen, weights)
    return chosen, weights


def _leave_to_caller(x: Tensor, experts: Sequence[tuple[Matrix, Matrix]], weights: Sequence[float]) -> Tensor | None:
    return None


@instead_of(_leave_to_caller)
def mix(x: Tensor, experts: Sequence[tuple[Matrix, Matrix]], weights: Sequence[float]) -> Tensor | None:
    """The weighted sum of down(relu(up(x))^2) over each (up, down), or None where the kernel cannot give it."""
    if not suits_kernels(x):
        return None
    width = x.shape[1]
    inner = len(experts[0][0].weight)
    may_round = allows_rounding(x)
    table = (Expert * len(experts))()
    for index, ((up, down), weight) in enumerate(zip(experts, weights, strict=True)):
        pair = (_as_stored(up, inner, width, may_round), _as_stored(down, width, inner, may_round))
        if None in pair:
            return None
        table[index] = Expert(*pair, weight)
    y = x.new_empty(1, width)
    address = ctypes.addressof(table)
    call_kernel("mix_experts", address, len(experts), width, inner, PLAIN_TYPES[x.dtype], x.contiguous(), y)
    return y


def _as_stored(matrix: Matrix, rows: int, columns: int, may_round: bool) -> StoredMatrix | None:
    """None unless it has this size, and the kernel can read it where it is."""
    weight, scale, scale_2 = matrix
    for tensor in (weight, scale):
        if tensor is not None and not (type(tensor) is nn.Parameter and tensor.is_cpu and tensor.is_contiguous()):
            return None
    if scale is None:
        is_readable = weight.shape == (rows, columns) and weight.dtype in PLAIN_TYPES
        return StoredMatrix(PLAIN_TYPES[weight.dtype], weight.data_ptr(), None, 1.0) if is_readable else None
    packed = PackedMatrix(weight, scale, scale_2)
    if (packed.rows, packed.columns) != (rows, columns):
        return None
    return StoredMatrix(packed.kernel_for_few_rows(may_round), weight.data_ptr(), scale.data_ptr(), packed.factor)
