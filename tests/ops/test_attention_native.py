"""The vision encoder on the native attention kernel. test_native_kernels.py holds each build to the definition."""

import pytest
import torch
from support import assert_close, parse_checkpoints

from nemotron_h_vl.ops import attention_native
from nemotron_h_vl.ops.native_library import call_kernel, has_kernel

pytestmark = pytest.mark.skipif(not has_kernel("self_attention"), reason="needs the CPU kernels")


@torch.no_grad()
def test_a_large_image_runs_on_the_kernel_and_equals_eager_attention(monkeypatch):
    calls = []
    monkeypatch.setattr(attention_native, "call_kernel", lambda *args: calls.append(call_kernel(*args)))
    encoder = parse_checkpoints.make_model().encoder.model_encoder
    pixels = torch.randn(2, 3, 400, 384, generator=torch.Generator().manual_seed(0))
    got = encoder(pixels).features
    encoder.config._attn_implementation = "eager"
    assert_close(got, encoder(pixels).features)
    assert len(calls) == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)], ids=str)
@torch.no_grad()
def test_more_heads_than_one_pass_lays_out(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(attention_native, "has_matrix_unit", lambda dtype: False)
    qkv = torch.randn(3, 512, 3, 11, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    got = attention_native.self_attention_on_cpu.__wrapped__(qkv)
    assert got.dtype == dtype
    torch.testing.assert_close(got.float(), attention_native.plain_self_attention(qkv.float()), atol=tolerance, rtol=0)
