"""The torch back end against the definitions, in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_relatively_close

from nemotron_h_vl.ops import mamba_torch


def recurrence(x, dt, A, B, C, D, state):
    B, C = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], dim=2) for tensor in (B, C))
    outputs = []
    for t in range(x.shape[1]):
        written = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t])
        state = torch.exp(dt[:, t] * A)[..., None, None] * state + written
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + D[:, None] * x[:, t])
    return torch.stack(outputs, dim=1), state


def scan_inputs(length, groups=3, rate=1.0):
    torch.manual_seed(length)
    batch, heads, head_dim, size = 2, 6, 5, 7
    x, dt = torch.randn(batch, length, heads, head_dim), F.softplus(torch.randn(batch, length, heads) - 2)
    B, C = torch.randn(2, batch, length, groups, size)
    return [x, dt, -rate * torch.rand(heads), B, C, torch.randn(heads), torch.randn(batch, heads, head_dim, size)]


@pytest.mark.parametrize(("length", "chunk_size"), [(1, 8), (7, 8), (8, 8), (37, 8), (37, 5), (150, 128)])
@pytest.mark.parametrize(("groups", "rate"), [(1, 1.0), (3, 1.0), (6, 0.05), (2, 100.0)])
def test_scan_and_its_gradients_follow_the_recurrence(length, chunk_size, groups, rate):
    ours = [tensor.requires_grad_() for tensor in scan_inputs(length, groups, rate)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    got, want = mamba_torch.scan(*ours, chunk_size), recurrence(*exact)
    for one, other in zip(got, want, strict=True):
        assert_close(one, other)

    with torch.no_grad():  # works in place, but not on the inputs
        for one, other in zip(mamba_torch.scan(*ours, chunk_size), want, strict=True):
            assert_close(one, other)
    assert all(torch.equal(one.double(), other) for one, other in zip(ours, exact, strict=True))

    seeds = [torch.randn_like(output) for output in want]
    gradients = torch.autograd.grad(got, ours, [seed.float() for seed in seeds])
    for one, other in zip(gradients, torch.autograd.grad(want, exact, seeds), strict=True):
        assert_relatively_close(one, other)


def test_steps_follow_the_recurrence():
    x, dt, A, B, C, D, state = scan_inputs(9)
    bias, limit = torch.randn(6), (0.4, 1.5)
    steps = (dt + bias).exp().log1p().clamp(*limit)
    want, final = recurrence(*(tensor.double() for tensor in (x, steps, A, B, C, D, state)))
    got = [mamba_torch.step(x[:, t], dt[:, t], A, B[:, t], C[:, t], D, state, bias, limit) for t in range(9)]
    assert_close(torch.stack(got, dim=1), want)
    assert_close(state, final)


def test_scan_keeps_a_float32_state_under_bfloat16_and_autocast():
    x, dt, A, B, C, D, state = scan_inputs(40)
    inputs = [x.bfloat16(), dt, A, B.bfloat16(), C.bfloat16(), D, state]
    with torch.autocast("cpu", torch.bfloat16):
        y, final = mamba_torch.scan(*inputs, 16)
    assert (y.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert_close(final, recurrence(*(tensor.double() for tensor in inputs))[1])


@torch.no_grad()
@pytest.mark.parametrize("has_bias", [True, False])
def test_convolution_equals_conv1d_at_once_and_by_steps(has_bias):
    torch.manual_seed(0)
    sequence, weight, bias = torch.randn(2, 72, 5), torch.randn(5, 4), torch.randn(5) if has_bias else None
    want = F.silu(F.conv1d(sequence.mT, weight[:, None], bias, groups=5)).mT
    history, x = sequence[:, :3].clone(), sequence[:, 3:]
    assert_close(mamba_torch.convolve(x, weight, bias, history), want)
    assert_close(torch.stack([mamba_torch.convolve_step(each, weight, bias, history) for each in x.unbind(1)], 1), want)


@torch.no_grad()
def test_gated_norm_gates_first_normalises_by_group_and_rounds_once():
    torch.manual_seed(0)
    x, gate, weight = torch.randn(2, 50, 24).bfloat16(), torch.randn(2, 50, 24).bfloat16(), torch.randn(24).bfloat16()
    groups = (x.double() * F.silu(gate.double())).split(8, dim=2)
    want = torch.cat([group / (group.square().mean(2, keepdim=True) + 1e-5).sqrt() for group in groups], 2) * weight
    assert torch.equal(mamba_torch.gated_norm(x, gate, weight, 8, 1e-5), want.bfloat16())
