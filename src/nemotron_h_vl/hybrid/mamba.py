"""One Mamba-2 layer, written once over the operations of either back end.

The symbols are the paper's: x is the input of the state space model, z its gate, dt the time step, A the decay rate,
B and C write and read the state, and D skips it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.ops.mamba_backends import MambaOps, select_ops
from nemotron_h_vl.ops.mamba_torch import time_steps


# These two are called as modules, with the operation as an argument, so that offloading hooks fetch their weights.
class CausalConv1d(nn.Conv1d):
    def forward(self, x: Tensor, history: Tensor, operation: Callable[..., Tensor]) -> Tensor:  # type: ignore[override]
        return operation(x, self.weight[:, 0], self.bias, history)


class GatedRMSNorm(nn.Module):
    def __init__(self, size: int, groups: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.group_size = size // groups
        self.eps = eps

    def forward(self, x: Tensor, gate: Tensor, operation: Callable[..., Tensor]) -> Tensor:
        return operation(x, gate, self.weight, self.group_size, self.eps)


class ScanInputs(NamedTuple):
    """All that depends on the position, each (batch, length, ...). `xBC` is the convolution's input."""

    xBC: Tensor
    x: Tensor
    dt: Tensor
    B: Tensor
    C: Tensor


class MambaMixer(nn.Module):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        self.config = config
        heads = config.mamba_num_heads
        x_size = heads * config.mamba_head_dim
        B_size = config.n_groups * config.ssm_state_size
        channels = x_size + 2 * B_size
        self.z_xBC_dt_sizes = (x_size, channels, heads)
        self.x_B_C_sizes = (x_size, B_size, B_size)

        self.in_proj = nn.Linear(config.hidden_size, sum(self.z_xBC_dt_sizes), bias=config.use_bias)
        self.conv1d = CausalConv1d(channels, channels, config.conv_kernel, groups=channels, bias=config.use_conv_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.norm = GatedRMSNorm(x_size, config.n_groups, config.layer_norm_epsilon)
        self.out_proj = nn.Linear(x_size, config.hidden_size, bias=config.use_bias)

    def reset_parameters(self) -> None:
        """As in the Mamba-2 paper: time steps log-uniform in their range, and decay rates uniform in [1, 16]."""
        config = self.config
        uniform = torch.rand(2, len(self.D), dtype=torch.float32)
        dt = config.time_step_min * torch.exp(uniform[0] * math.log(config.time_step_max / config.time_step_min))
        init.copy_(self.dt_bias, dt.clamp(min=config.time_step_floor).expm1().log())
        init.copy_(self.A_log, torch.log(1 + 15 * uniform[1]))
        init.ones_(self.D)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        """hidden is (batch, length, hidden size), with any padding at the end of a row."""
        config = self.config
        z, xBC, dt = self.in_proj(hidden).split(self.z_xBC_dt_sizes, dim=-1)
        ops, A, D, dt_bias = span.constants(id(self), partial(self._constants, z.device))
        history, state = self._recall(cache, xBC)

        if span.is_step and not torch.is_grad_enabled():  # both operations update their memory in place
            x, B, C = self._split(self.conv1d(xBC[:, 0], history, ops.convolve_step))
            y = ops.step(x, dt[:, 0], A, B, C, D, state, dt_bias, config.time_step_limit)[:, None]
        else:
            samples = None if span.samples is None else span.samples.to(xBC.device)
            x, B, C = self._split(self.conv1d(xBC, history, partial(ops.convolve, samples=samples)))
            # A time step of zero passes the state through unchanged.
            dt = span.zero_padding(time_steps(dt, dt_bias, config.time_step_limit))
            y, state = ops.scan(x, dt, A, B, C, D, state, config.chunk_size, samples)
            history = span.advance_window(history, xBC)
            if span.replays is not None and cache is not None:
                span.replays.append(partial(self._replay, cache, ops, ScanInputs(xBC, x, dt, B, C), A, D))

        if cache is not None:
            cache.store(history=history, state=state)
        output: Tensor = self.out_proj(self.norm(y.flatten(2), z, ops.gated_norm))
        return output

    def _constants(self, device: torch.device) -> tuple[MambaOps, Tensor, Tensor, Tensor]:
        ops = select_ops(self.config.mamba_backend, device.type)
        return ops, -self.A_log.float().exp(), self.D.float(), self.dt_bias.float()

    def _replay(self, cache: LayerCache, ops: MambaOps, inputs: ScanInputs, A: Tensor, D: Tensor, count: int) -> None:
        """Advance the cache by the first positions of an earlier call. That needs no projection, so it is cheap."""
        first = ScanInputs._make(tensor[:, :count] for tensor in inputs)
        history, state = self._recall(cache, first.xBC)
        _, state = ops.scan(first.x, first.dt, A, first.B, first.C, D, state, self.config.chunk_size)
        history = torch.cat([history, first.xBC], dim=1)[:, count:]
        cache.store(history=history, state=state)

    def _split(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., channels) -> x (..., heads, head size), and B and C (..., groups, state size)."""
        x, B, C = xBC.split(self.x_B_C_sizes, dim=-1)
        by_head = (self.config.mamba_num_heads, -1)
        by_group = (self.config.n_groups, -1)
        return x.unflatten(-1, by_head), B.unflatten(-1, by_group), C.unflatten(-1, by_group)

    def _recall(self, cache: LayerCache | None, xBC: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's history and the recurrent state so far; zeros at the start of a sequence."""
        if cache is not None and cache.tensors:
            return cache.tensors["history"], cache.tensors["state"]
        config = self.config
        batch, _, channels = xBC.shape
        history = xBC.new_zeros(batch, config.conv_kernel - 1, channels)
        state_shape = (batch, config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size)
        state = xBC.new_zeros(state_shape, dtype=torch.promote_types(xBC.dtype, torch.float32))
        return history, state
