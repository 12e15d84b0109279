"""The CPU's products: widened where it has no 16-bit matrix unit, and in other forms in float32."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from support import Operations, assert_relatively_close, count_calls, picture, text_ids

from nemotron_h_vl.ops import linear_cpu, native_library


@pytest.fixture
def has_unit(monkeypatch):
    return lambda answer: monkeypatch.setattr(linear_cpu, "has_matrix_unit", lambda dtype: answer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("shape", "outputs", "has_bias"), [((9, 24), 64, False), ((2, 7, 24), 150, True)])
@pytest.mark.parametrize("has_onednn", [True, False])
def test_the_exact_product_is_rounded_once(monkeypatch, dtype, shape, outputs, has_bias, has_onednn):
    monkeypatch.setattr(linear_cpu, "WEIGHTS_PER_BLOCK", 1)
    if not has_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    torch.manual_seed(0)
    # Whole numbers, whose sums are exact in float32 and too long for 16 bits.
    operands = [torch.randint(-99, 99, size).to(dtype) for size in (shape, (outputs, 24), (outputs,))][: 2 + has_bias]
    want = F.linear(*(each.double() for each in operands)).to(dtype)
    assert torch.equal(linear_cpu.widened_linear(*operands), want)


@pytest.mark.parametrize("rows", [(), (1, 1), (1, 2), (2, 1), (3, 5), (1, 0)], ids=str)
@pytest.mark.parametrize(("outputs", "has_bias"), [(64, True), (75, False)])
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="other CPUs keep torch's own form")
@pytest.mark.parametrize("is_amd", [False, True])
@torch.no_grad()
def test_a_wide_float32_layer_gives_the_same_in_every_form(monkeypatch, rows, outputs, has_bias, is_amd):
    monkeypatch.setattr(native_library, "LIBRARY", None)
    monkeypatch.setattr(linear_cpu, "is_amd", lambda: is_amd)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(512, outputs, has_bias), torch.randn(*rows, 1024)[..., ::2]
    if has_bias:
        layer.bias.data = torch.randn(2 * outputs)[::2]
    with Operations() as operations, linear_cpu.fast_products(x):
        got = layer(x)
    torch.testing.assert_close(got, layer.double()(x.double()).float())
    assert any(word in str(op) for op, _ in operations.calls for word in ("bmm", "mkldnn")) == (
        is_amd and x.numel() > 0
    )


def narrow_products(function):
    """The number of rows in each 16-bit product with a weight."""
    with Operations() as operations, torch.no_grad():
        function()
    products = [
        args[-2] for op, args in operations.calls if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    ]
    return [len(x) for x in products if x.dtype == torch.bfloat16]


def test_every_large_product_is_widened_unless_the_cpu_has_a_unit(model, processor, has_unit):
    inputs = processor([picture(1, 130, 60)], "Look: <image>?", return_tensors="pt")
    want = model(**inputs).logits
    model.bfloat16()
    has_unit(False)
    assert len(narrow_products(lambda: model(**inputs))) == 1  # the patches' embedding, which is small
    assert set(narrow_products(lambda: model(text_ids(1, 1)))) == {1}
    with torch.no_grad():
        assert_relatively_close(model(**inputs).logits, want, 5e-2)
    has_unit(True)
    linear_layers = sum(type(module) is torch.nn.Linear for module in model.modules())
    assert len(narrow_products(lambda: model(**inputs))) == linear_layers


@torch.no_grad()
def test_adapters_and_hooks_still_run(model, has_unit):
    torch.manual_seed(0)
    ids, before = text_ids(1, 20), model(text_ids(1, 20)).logits
    adapted = get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False, lora_alpha=32))
    want = adapted(ids).logits
    assert (want - before).abs().max() > 0.2 * want.abs().max()
    has_unit(False)
    calls = count_calls(model.language_model.backbone.layers[0].mixer.in_proj)
    assert_relatively_close(adapted.bfloat16()(ids).logits, want, 5e-2)
    assert calls == [1]
