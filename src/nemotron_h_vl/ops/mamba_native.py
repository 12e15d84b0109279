"""The operations of a Mamba-2 layer in the CPU kernels. `mamba_torch` defines them, and gives the shapes.

Training, packed rows, mixed dtypes and unusual sizes stay with torch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemotron_h_vl.ops.mamba_torch import convolve as convolve_in_torch
from nemotron_h_vl.ops.mamba_torch import convolve_step as convolve_step_in_torch
from nemotron_h_vl.ops.mamba_torch import gated_norm as gated_norm_in_torch
from nemotron_h_vl.ops.mamba_torch import scan as scan_in_torch
from nemotron_h_vl.ops.mamba_torch import step as step_in_torch
from nemotron_h_vl.ops.native_library import PLAIN_TYPES, call_kernel, instead_of

# As in native/mamba.h.
WIDEST_VECTOR = 16
TAPS = 4
MAX_STATE_SIZE = 256
MAX_NORM_GROUP = 8192


@instead_of(convolve_in_torch)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None
) -> Tensor | None:
    if samples is not None:
        return None
    return _convolve(x, weight, bias, history.contiguous(), is_step=False)


@instead_of(convolve_step_in_torch)
def convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor | None:
    if not history.is_contiguous():
        return None
    return _convolve(x, weight, bias, history, is_step=True)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, is_step: bool) -> Tensor | None:
    batch = x.shape[0]
    length = 1 if is_step else x.shape[1]
    channels = x.shape[-1]
    has_shapes = weight.shape == (channels, TAPS) and history.shape == (batch, TAPS - 1, channels)
    if not has_shapes or channels % WIDEST_VECTOR or not _share_a_type(x, weight, bias, history):
        return None
    y = x.new_empty(x.shape)
    tensors = (x.contiguous(), weight.contiguous(), _contiguous(bias), history, y)
    call_kernel("mamba_convolve", PLAIN_TYPES[x.dtype], *tensors, batch, length, channels, is_step)
    return y


@instead_of(scan_in_torch)
def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    state: Tensor,
    chunk_size: int,
    samples: Tensor | None = None,
) -> tuple[Tensor, Tensor] | None:
    if samples is not None or not _suits_scan(x, B, C, state):
        return None
    state = state.clone(memory_format=torch.contiguous_format)
    return _advance(x.shape[1], x, dt, A, B, C, D, state), state


@instead_of(step_in_torch)
def step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    state: Tensor,
    bias: Tensor,
    limit: Sequence[float],
) -> Tensor | None:
    if not (_suits_scan(x, B, C, state) and state.is_contiguous()):
        return None
    return _advance(1, x, dt, A, B, C, D, state, _as_floats(bias), limit)


def _suits_scan(x: Tensor, B: Tensor, C: Tensor, state: Tensor) -> bool:
    heads, head_size = x.shape[-2:]
    groups, state_size = B.shape[-2:]
    if head_size % WIDEST_VECTOR or state_size % WIDEST_VECTOR or state_size > MAX_STATE_SIZE or heads % groups:
        return False
    has_shape = state.shape == (x.shape[0], heads, head_size, state_size)
    return has_shape and state.dtype == torch.float32 and _share_a_type(x, B, C)


def _advance(
    length: int,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    state: Tensor,
    dt_bias: Tensor | None = None,
    dt_limit: Sequence[float] = (0, 0),
) -> Tensor:
    """Update a contiguous state in place. With a bias, the kernel applies `time_steps` itself."""
    batch, heads, head_size, state_size = state.shape
    y = x.new_empty(x.shape)
    inputs = (x.contiguous(), _as_floats(dt), _as_floats(A), B.contiguous(), C.contiguous(), _as_floats(D))
    sizes = (batch, length, heads, head_size, B.shape[-2], state_size)
    call_kernel("mamba_scan", PLAIN_TYPES[x.dtype], *inputs, state, y, *sizes, dt_bias, *map(float, dt_limit))
    return y


@instead_of(gated_norm_in_torch)
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor | None:
    if gate.shape != x.shape:
        return None
    return _normalise(x, gate, weight, group_size, eps)


def _rms_norm_in_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@instead_of(_rms_norm_in_torch)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """The norm ahead of each layer, on any device: `gated_norm` with one group and no gate."""
    return _normalise(x, None, weight, x.shape[-1], eps)


def _normalise(x: Tensor, gate: Tensor | None, weight: Tensor, group_size: int, eps: float) -> Tensor | None:
    channels = x.shape[-1]
    if group_size % WIDEST_VECTOR or group_size > MAX_NORM_GROUP or channels % group_size:
        return None
    if weight.shape != (channels,) or not _share_a_type(x, gate, weight):
        return None
    y = x.new_empty(x.shape)
    tensors = (x.contiguous(), _contiguous(gate), weight.contiguous(), y)
    call_kernel("rms_norm", PLAIN_TYPES[x.dtype], *tensors, x.numel(), channels, group_size, float(eps))
    return y


def _share_a_type(x: Tensor, *others: Tensor | None) -> bool:
    return x.dtype in PLAIN_TYPES and all(other is None or other.dtype == x.dtype for other in others)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _as_floats(x: Tensor) -> Tensor:
    return x.float().contiguous()
