"""The operations of a Mamba-2 layer in plain torch, for any device. `mamba_cuda` has the same signatures.

Axes: b batch, l and s positions, c channels, w convolution taps, h heads, p head size, g groups, r heads per group,
n state size.

`samples` (b, l) numbers the samples of packed rows from 0. Such rows start from an empty history and state.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Decay is cut off at exp(-50) = 2e-22. Smaller factors change nothing, and their products are denormal numbers,
# which a CPU multiplies many times more slowly.
MIN_LOG_DECAY = -50.0
# The work inside a chunk grows with its square, and so does the rounding error of its summed decays.
# CPU inference is fastest on chunks that fit its caches. A GPU pays for each launch, and autograd keeps each state.
MAX_CHUNK_SIZE, MAX_CPU_INFERENCE_CHUNK_SIZE = 64, 32
Operation = TypeVar("Operation", bound=Callable[..., Any])


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.itemsize < 4 else x


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_grad_enabled()


def _recomputed(operation: Operation) -> Operation:
    """Autograd keeps only the inputs. The steps between take most of a layer's memory, and little of its time."""

    @functools.wraps(operation)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return operation(*args, **kwargs)
        return checkpoint(operation, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return cast(Operation, run)


def _by_chunks(run: Callable[[int, int], Tensor], x: Tensor) -> Tensor:
    """Join `run(start, end)` over the positions of x (b, l, c), in its dtype. Small parts stay in a CPU's cache."""
    length, size = x.shape[1], MAX_CPU_INFERENCE_CHUNK_SIZE
    if length <= size or not _is_cpu_inference(x):
        return run(0, length).to(x.dtype)
    y = x.new_empty(x.shape)
    for start in range(0, length, size):
        y[:, start : start + size] = run(start, min(start + size, length))
    return y


@_recomputed
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None) -> Tensor:
    """SiLU of a depthwise causal convolution. x (b, l, c) follows history (b, w - 1, c); weight is (c, w)."""
    inputs, taps, reach = torch.cat([history, x], dim=1), _widen(weight).T.contiguous(), history.shape[1]
    samples = None if samples is None else F.pad(samples, (reach, 0))

    def run(start: int, end: int) -> Tensor:
        window = _widen(inputs[:, start : end + reach])
        y = window[:, reach:] * taps[reach]
        for tap in range(reach):
            earlier = window[:, tap : tap - reach]
            if samples is not None:
                is_own = samples[:, start + tap : end + tap] == samples[:, start + reach : end + reach]
                earlier = earlier.where(is_own[..., None], 0)
            y.addcmul_(earlier, taps[tap])
        return F.silu(y if bias is None else y.add_(bias))

    return _by_chunks(run, x)


def convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    """`convolve` for one position, x (b, c), which is shifted into history in place."""
    window = torch.cat([history, x[:, None]], dim=1)
    history.copy_(window[:, 1:])
    y = (_widen(window) * weight.T).sum(dim=1)
    return F.silu(y if bias is None else y.add_(bias)).to(x.dtype)


def time_steps(dt: Tensor, bias: Tensor, limit: Sequence[float]) -> Tensor:
    """From the projection's raw dt (..., h) and a float32 bias (h)."""
    return F.softplus(dt + bias).clamp(*limit)


@_recomputed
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
) -> tuple[Tensor, Tensor]:
    """Run S = exp(dt A) S + dt x B^T, y = S C + D x along a sequence; return y and the last S.

    x (b, l, h, p); dt (b, l, h); A and D (h); B and C (b, l, g, n); state (b, h, p, n), which is left unchanged.
    """
    chunk_size = min(chunk_size, MAX_CPU_INFERENCE_CHUNK_SIZE if _is_cpu_inference(x) else MAX_CHUNK_SIZE)
    groups, y, pieces = B.shape[2], torch.empty_like(x, memory_format=torch.contiguous_format), []
    # A copy, laid out so that both products with it are plain row-major ones.
    state = rearrange(state, "b (g r) p n -> (b g) n r p", g=groups).clone(memory_format=torch.contiguous_format)
    samples = None if samples is None else F.pad(samples, (1, 0))
    # For autograd the inputs are split and the outputs joined: a slice's gradient is as large as the whole tensor.
    chunks = zip(*(tensor.split(chunk_size, dim=1) for tensor in (x, dt, B, C)), strict=True)
    with torch.autocast(x.device.type, enabled=False):
        for start, chunk in zip(range(0, x.shape[1], chunk_size), chunks, strict=True):
            x_, dt_, B_, C_ = map(_widen, chunk)
            own = None if samples is None else samples[:, start : start + chunk_size + 1]
            piece, state = _scan_chunk(x_, dt_, A, B_, C_, D, state, own)
            if torch.is_grad_enabled():
                pieces.append(piece.to(x.dtype))
            else:
                y.unflatten(2, (groups, -1))[:, start : start + chunk_size] = piece
    y = torch.cat(pieces, dim=1).flatten(2, 3) if pieces else y
    return y, rearrange(state, "(b g) n r p -> b (g r) p n", g=groups).contiguous()


def _scan_chunk(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor, samples: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Within a chunk the recurrence is a masked attention: position l reads position s with weight C_l B_s decay.

    The state is (b g, n, r, p), and y is (b, l, g, r, p). `samples` (b, 1 + l) begins with that of the state.
    """
    batch, _, groups, _ = B.shape
    B, C = (rearrange(tensor, "b l g n -> (b g) l n") for tensor in (B, C))
    x = rearrange(x, "b l (g r) p -> (b g) l r p", g=groups).clone(memory_format=torch.contiguous_format)
    dt, log_decay = (rearrange(tensor, "b l (g r) -> (b g) r l", g=groups).contiguous() for tensor in (dt, dt * A))
    scores = (C @ B.mT).tril()
    if samples is None:
        log_decay = log_decay.cumsum(-1)  # from the chunk's start
        survival = _decay(log_decay[:, None, :, -1:])
    else:  # a sample reads only its own positions and state, and only the last one leaves a state
        same = (samples[:, :, None] == samples[:, None]).repeat_interleave(groups, dim=0)
        log_decay = (log_decay[:, :, None] * same[:, None, 1:, 1:].tril()).sum(-1)
        survival = _decay(log_decay[:, None, :, -1:]) * same[:, -1, 0, None, None, None]
        scores, B, C = scores * same[:, 1:, 1:], B * same[:, 1:, -1:], C * same[:, 1:, :1]

    weights = _decay(log_decay[..., :, None] - log_decay[..., None, :])
    weights = _scale(_scale(weights, scores[:, None]), dt[:, :, None])
    weights.diagonal(dim1=-2, dim2=-1).add_(D.view(groups, -1, 1).repeat(batch, 1, 1))
    carried = (C @ state.flatten(2)).unflatten(2, state.shape[2:])
    y = (weights @ x.transpose(1, 2)).addcmul_(carried.transpose(1, 2), _decay(log_decay)[..., None])

    left_at_end = _scale(x, (dt * _decay(log_decay[..., -1:] - log_decay)).mT[..., None])
    state = _scale(state, survival)
    state.flatten(2).baddbmm_(B.mT, left_at_end.flatten(2))
    return rearrange(y, "(b g) r l p -> b l g r p", g=groups), state


def _scale(x: Tensor, factor: Tensor) -> Tensor:
    """In place, unless autograd needs x. Fresh memory would cost more than the arithmetic."""
    return x * factor if torch.is_grad_enabled() else x.mul_(factor)


def _decay(log_decay: Tensor) -> Tensor:
    # Positive values belong to future positions. They are masked later, but must not overflow first.
    return log_decay.clamp(MIN_LOG_DECAY, -MIN_LOG_DECAY).exp_()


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
) -> Tensor:
    """`time_steps` and `scan` for one position, so without the l axis. The state is updated in place."""
    dt = time_steps(dt, bias, limit)
    batch, groups, state_size = B.shape
    by_group = state.view(batch, groups, -1, state_size)
    state.mul_(torch.exp(dt * A)[..., None, None])
    by_group.addcmul_((x * dt[..., None]).reshape(batch, groups, -1, 1), B[:, :, None])
    with torch.autocast(x.device.type, enabled=False):
        y = (by_group @ _widen(C)[..., None]).view_as(x)
    return torch.addcmul(y, x, D[:, None]).to(x.dtype)


@_recomputed
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor:
    """Gate x (b, l, c), then RMS-normalise each run of `group_size` channels. Rounds once, at the end."""

    def run(start: int, end: int) -> Tensor:
        gated = (x[:, start:end] * F.silu(_widen(gate[:, start:end]))).unflatten(-1, (-1, group_size))
        return F.rms_norm(gated, [group_size], eps=eps).flatten(-2) * weight

    return _by_chunks(run, x)


@dataclass(frozen=True)
class MambaOps:
    """A back end. Whatever it does not replace runs in plain torch."""

    convolve: Callable[..., Tensor] = convolve
    convolve_step: Callable[..., Tensor] = convolve_step
    scan: Callable[..., tuple[Tensor, Tensor]] = scan
    step: Callable[..., Tensor] = step
    gated_norm: Callable[..., Tensor] = gated_norm
