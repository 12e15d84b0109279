"""A stand-in for causal-conv1d, whose kernels are CUDA C++ and cannot run on a CPU.

It does the arithmetic in torch, and refuses the layouts that release 1.7.0 refuses or silently mishandles.
"""

import torch
import torch.nn.functional as F


def _convolve(x, weight, bias, history, activation):
    assert activation == "silu"
    assert 2 <= weight.shape[1] <= 4
    assert bias is None or bias.dtype == weight.dtype
    assert history is None or (history.dtype, history.shape) == (x.dtype, (*x.shape[:2], weight.shape[1] - 1))
    inputs = F.pad(x, (weight.shape[1] - 1, 0)) if history is None else torch.cat([history, x], dim=2)
    y = F.conv1d(inputs.float(), weight[:, None].float(), None if bias is None else bias.float(), groups=len(weight))
    return torch.empty_like(x).copy_(F.silu(y))


def causal_conv1d_fn(x, weight, bias, activation, initial_states=None, seq_idx=None):
    channel_last = x.stride(1) == 1 and x.stride(2) > 1
    assert channel_last or x.stride(2) == 1
    if channel_last:
        assert x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == x.data_ptr() % 16 == 0
    assert initial_states is None or (channel_last and initial_states.stride(1) == 1)
    if seq_idx is None or x.is_meta:
        return _convolve(x, weight, bias, initial_states, activation)
    assert (channel_last, initial_states, seq_idx.dtype, seq_idx.is_contiguous()) == (True, None, torch.int32, True)
    rows = (
        row[None].split(own.unique_consecutive(return_counts=True)[1].tolist(), 2)
        for row, own in zip(x, seq_idx, strict=True)
    )
    y = torch.cat([torch.cat([_convolve(part, weight, bias, None, activation) for part in row], 2) for row in rows])
    return torch.empty_like(x).copy_(y)


def causal_conv1d_update(x, conv_state, weight, bias, activation):
    y = _convolve(x[..., None], weight, bias, conv_state, activation)
    conv_state.copy_(torch.cat([conv_state, x[..., None]], dim=2)[..., 1:])
    return y[..., 0]
