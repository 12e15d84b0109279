"""The operations of a Mamba-2 layer in plain torch, for any device. The other back ends have the same signatures.

Axes: b batch, l and s positions, c channels, w convolution taps, h heads, p head size, g groups, r heads per group,
n state size.

`samples` (b, l) numbers the samples of packed rows from 0. Such rows start from an empty history and state.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Decay is cut off at exp(-50) = 2e-22. Smaller factors change nothing, and their products are denormal numbers,
# which a CPU multiplies many times more slowly.
MIN_LOG_DECAY = -50.0
# The work inside a chunk grows with its square, and so does the rounding error of its summed decays.
# A GPU pays for each launch, and autograd keeps each chunk's state.
MAX_CHUNK_SIZE = 64
# CPU inference is fastest on chunks that fit its caches.
MAX_CPU_INFERENCE_CHUNK_SIZE = 32

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _widen(x: Tensor) -> Tensor:
    """To float32, unless it is that wide already."""
    return x.float() if x.itemsize < 4 else x


def _contiguous_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _scale(x: Tensor, factor: Tensor) -> Tensor:
    """In place, unless autograd needs x. Fresh memory would cost more than the arithmetic."""
    if torch.is_grad_enabled():
        return x * factor
    return x.mul_(factor)


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_grad_enabled()


def _recomputed(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Autograd keeps only the inputs. The steps between take most of a layer's memory, and little of its time."""

    @functools.wraps(operation)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.is_grad_enabled():
            return operation(*args, **kwargs)
        with_options = functools.partial(operation, **kwargs)
        result: Result = checkpoint(with_options, *args, use_reentrant=False, preserve_rng_state=False)
        return result

    return run


def _by_chunks(run: Callable[[int, int], Tensor], x: Tensor) -> Tensor:
    """Join `run(start, end)` over the positions of x (b, l, c), in its dtype. Small parts stay in a CPU's cache."""
    length = x.shape[1]
    if length <= MAX_CPU_INFERENCE_CHUNK_SIZE or not _is_cpu_inference(x):
        return run(0, length).to(x.dtype)
    y = x.new_empty(x.shape)
    for start in range(0, length, MAX_CPU_INFERENCE_CHUNK_SIZE):
        end = min(start + MAX_CPU_INFERENCE_CHUNK_SIZE, length)
        y[:, start:end] = run(start, end)
    return y


@_recomputed
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None) -> Tensor:
    """SiLU of a depthwise causal convolution. x (b, l, c) follows history (b, w - 1, c); weight is (c, w)."""
    reach = history.shape[1]
    inputs = torch.cat([history, x], dim=1)
    taps = _widen(weight).T.contiguous()  # (w, c)
    if samples is not None:
        samples = F.pad(samples, (reach, 0))

    def run(start: int, end: int) -> Tensor:
        window = _widen(inputs[:, start : end + reach])
        y = window[:, reach:] * taps[reach]
        for tap in range(reach):
            earlier = window[:, tap : tap - reach]
            if samples is not None:
                same_sample = samples[:, start + tap : end + tap] == samples[:, start + reach : end + reach]
                earlier = earlier.where(same_sample[..., None], 0)
            y.addcmul_(earlier, taps[tap])
        if bias is not None:
            y.add_(bias)
        return F.silu(y)

    return _by_chunks(run, x)


def convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    """`convolve` for one position, x (b, c), which is shifted into history in place."""
    window = torch.cat([history, x[:, None]], dim=1)
    history.copy_(window[:, 1:])
    y = (_widen(window) * weight.T).sum(dim=1)
    if bias is not None:
        y.add_(bias)
    return F.silu(y).to(x.dtype)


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
    largest_chunk = MAX_CPU_INFERENCE_CHUNK_SIZE if _is_cpu_inference(x) else MAX_CHUNK_SIZE
    chunk_size = min(chunk_size, largest_chunk)
    groups = B.shape[2]
    # Laid out so that both products with it are plain row-major ones.
    state = _contiguous_copy(rearrange(state, "b (g r) p n -> (b g) n r p", g=groups))
    if samples is not None:
        samples = F.pad(samples, (1, 0))

    # For autograd the inputs are split and the outputs joined: a slice's gradient is as large as the whole tensor.
    # Inference writes each chunk's output straight into y.
    splits = [tensor.split(chunk_size, dim=1) for tensor in (x, dt, B, C)]
    outputs = []
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    with torch.autocast(x.device.type, enabled=False):
        for index, (x_chunk, dt_chunk, B_chunk, C_chunk) in enumerate(zip(*splits, strict=True)):
            start = index * chunk_size
            end = start + chunk_size
            chunk_samples = None if samples is None else samples[:, start : end + 1]
            output, state = _scan_chunk(x_chunk, dt_chunk, A, B_chunk, C_chunk, D, state, chunk_samples)
            if torch.is_grad_enabled():
                outputs.append(output.to(x.dtype))
            else:
                y.unflatten(2, (groups, -1))[:, start:end] = output
    if outputs:
        y = torch.cat(outputs, dim=1).flatten(2, 3)
    return y, rearrange(state, "(b g) n r p -> b (g r) p n", g=groups).contiguous()


def _scan_chunk(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor, samples: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Within a chunk the recurrence is a masked attention: position l reads position s with weight C_l B_s decay.

    The state is (b g, n, r, p), and y is (b, l, g, r, p). `samples` (b, 1 + l) begins with that of the state.
    """
    groups = B.shape[2]
    x = _contiguous_copy(rearrange(_widen(x), "b l (g r) p -> (b g) l r p", g=groups))
    B = rearrange(_widen(B), "b l g n -> (b g) l n")
    C = rearrange(_widen(C), "b l g n -> (b g) l n")
    dt = _widen(dt)
    step_log_decay = rearrange(dt * A, "b l (g r) -> (b g) r l", g=groups).contiguous()
    dt = rearrange(dt, "b l (g r) -> (b g) r l", g=groups).contiguous()
    scores = (C @ B.mT).tril()  # (b g, l, s)

    # log_decay (b g, r, l) is summed from the start of the chunk, or of the sample.
    if samples is None:
        log_decay = step_log_decay.cumsum(-1)
        state_decay = _decay(log_decay[:, None, :, -1:])
    else:
        same_sample = (samples[:, :, None] == samples[:, None]).repeat_interleave(groups, dim=0)
        may_read = same_sample[:, 1:, 1:]
        is_in_first_sample = same_sample[:, 1:, :1]
        is_in_last_sample = same_sample[:, 1:, -1:]
        state_survives = same_sample[:, -1, 0, None, None, None]
        log_decay = (step_log_decay[:, :, None] * may_read[:, None].tril()).sum(-1)
        state_decay = _decay(log_decay[:, None, :, -1:]) * state_survives
        scores = scores * may_read
        C = C * is_in_first_sample  # only the sample that left the state reads it
        B = B * is_in_last_sample  # and only the last one leaves a state

    y = _read_chunk(x, dt, D.view(groups, -1), scores, log_decay)
    y = _add_read_state(y, state, C, log_decay)
    state = _write_state(_scale(state, state_decay), x, dt, B, log_decay)
    return rearrange(y, "(b g) r l p -> b l g r p", g=groups), state


def _read_chunk(x: Tensor, dt: Tensor, D: Tensor, scores: Tensor, log_decay: Tensor) -> Tensor:
    """What each position reads from the chunk's own inputs: (b g, r, l, p). D is (g, r)."""
    weights = _decay(log_decay[..., :, None] - log_decay[..., None, :])  # (b g, r, l, s)
    weights = _scale(weights, scores[:, None])
    weights = _scale(weights, dt[:, :, None])
    # The skip connection D x joins the diagonal, which saves a pass over x.
    batch = len(x) // len(D)
    weights.diagonal(dim1=-2, dim2=-1).add_(D[..., None].repeat(batch, 1, 1))
    return weights @ x.transpose(1, 2)


def _add_read_state(y: Tensor, state: Tensor, C: Tensor, log_decay: Tensor) -> Tensor:
    """Add to y, in place, what each position reads from the state that the chunk began with."""
    read = (C @ state.flatten(2)).unflatten(2, state.shape[2:])  # (b g, l, r, p)
    return y.addcmul_(read.transpose(1, 2), _decay(log_decay)[..., None])


def _write_state(state: Tensor, x: Tensor, dt: Tensor, B: Tensor, log_decay: Tensor) -> Tensor:
    """Add to the state, in place, what is left of each input at the chunk's end. Inference overwrites x."""
    decay_to_end = _decay(log_decay[..., -1:] - log_decay)
    left_at_end = _scale(x, (dt * decay_to_end).mT[..., None])
    state.flatten(2).baddbmm_(B.mT, left_at_end.flatten(2))
    return state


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
    state.mul_(torch.exp(dt * A)[..., None, None])

    grouped_state = state.view(batch, groups, -1, state_size)  # (b, g, r p, n)
    written = (x * dt[..., None]).reshape(batch, groups, -1, 1)
    grouped_state.addcmul_(written, B[:, :, None])

    with torch.autocast(x.device.type, enabled=False):
        y = (grouped_state @ _widen(C)[..., None]).view_as(x)
    return torch.addcmul(y, x, D[:, None]).to(x.dtype)


@_recomputed
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor:
    """Gate x (b, l, c), then RMS-normalise each run of `group_size` channels. Rounds once, at the end."""

    def run(start: int, end: int) -> Tensor:
        gated = x[:, start:end] * F.silu(_widen(gate[:, start:end]))
        grouped = gated.unflatten(-1, (-1, group_size))
        normalised = F.rms_norm(grouped, [group_size], eps=eps)
        return normalised.flatten(-2) * weight

    return _by_chunks(run, x)
