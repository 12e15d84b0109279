"""What only a GPU can show. Run with `make test-gpu`."""

import pytest
import torch
from support import (
    assert_close,
    assert_relatively_close,
    backend_checks,
    checkpoints,
    picture,
    scattered_mask,
    text_ids,
)
from torch.profiler import ProfilerActivity, profile

from nemotron_h_vl import NemotronHCache
from nemotron_h_vl.ops.mamba_cuda import missing_packages

pytestmark = pytest.mark.gpu

FULL_WIDTH_MAMBA = {"hybrid_override_pattern": "M", "mamba_num_heads": 128, "mamba_head_dim": 80}
FULL_WIDTH_MAMBA |= {"n_groups": 8, "ssm_state_size": 128, "chunk_size": 128}
# The published head sizes, in the vision encoder and the language model.
ATTENTION = {"head_dim": 128, "num_attention_heads": 10, "num_key_value_heads": 2, "hybrid_override_pattern": "*-*"}
TOWER = checkpoints.TINY_TOWER | {"hidden_size": 160}


@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [
        (backend_checks.ALIGNED, torch.float32, 1e-4),
        (backend_checks.UNALIGNED, torch.float32, 1e-4),
        (FULL_WIDTH_MAMBA, torch.float32, 1e-4),
        (FULL_WIDTH_MAMBA, torch.bfloat16, 5e-2),
    ],
    ids=["aligned", "unaligned", "full width", "full width, bfloat16"],
)
def test_the_kernels_equal_the_torch_back_end(sizes, dtype, tolerance, record_property):
    difference = backend_checks.worst_difference(checkpoints.make_model(**sizes).to("cuda", dtype), length=300)
    record_property("difference", difference)
    assert 0 < difference < tolerance


@pytest.mark.parametrize("backend", ["cuda", "torch"])
@pytest.mark.parametrize(
    "sizes",
    [backend_checks.ALIGNED, backend_checks.UNALIGNED, FULL_WIDTH_MAMBA],
    ids=["aligned", "unaligned", "full width"],
)
def test_packed_samples_equal_separate_ones(sizes, backend, record_property):
    model = checkpoints.make_model(**sizes, mamba_backend=backend).cuda()
    difference, leak = backend_checks.packing_errors(model, [5, 123, 2, 1, 170, 40])
    record_property("difference", difference)
    record_property("leak", leak)
    assert difference < 1e-4
    assert leak <= (1e-6 if backend == "cuda" else 0)


def test_every_adapter_gets_a_gradient_on_the_kernels(model):
    assert backend_checks.adapters_without_gradient(model.to("cuda", torch.bfloat16)) == []


def kernels_of(function):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return " ".join(event.key for event in profiler.key_averages())


def test_auto_runs_all_five_kernels(model):
    launched = kernels_of(lambda: model.cuda().generate(text_ids(1, 40).cuda(), max_new_tokens=2))
    if "causal-conv1d" in missing_packages():
        convolutions = ("_convolve_kernel", "_convolve_step_kernel")
    else:
        convolutions = ("conv1d_channellast_fwd", "conv1d_update")
    for kernel in (*convolutions, "_chunk_scan_fwd", "_scan_update", "_layer_norm_fwd"):
        assert kernel in launched


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 5}], ids=str)
def test_a_mixed_padded_batch_generates_as_on_the_cpu(model, processor, options, kind):
    inputs = processor(
        [[], [picture(1, 130, 60)]], ["Only text.", "<image>?"], padding_side="right", return_tensors="pt"
    )
    options = options | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(**inputs, **options)
    got = model.cuda().generate(**inputs.to("cuda"), **options, cache_implementation=kind)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


@torch.no_grad()
def test_a_prompt_past_the_32_bit_limit_of_the_kernels():
    model, ids, logits = checkpoints.make_model(**FULL_WIDTH_MAMBA).cuda(), text_ids(1, 100_000).cuda(), []
    for model.config.mamba_backend in ("cuda", "torch"):
        logits.append(model(ids, logits_to_keep=8000).logits)
    assert_relatively_close(*logits)


@torch.no_grad()
def run_attention(model, pixels, mask, sizes):
    ids, cache = text_ids(*mask.shape).cuda(), NemotronHCache(model.config)
    pieces = ids.split(sizes, dim=1)
    logits = [model(x, mask[:, : cache.get_seq_length() + x.shape[1]], cache=cache).logits for x in pieces]
    return model.extract_feature(pixels), torch.cat(logits, dim=1)


@pytest.mark.parametrize(
    ("padded", "sizes"), [(False, [150, 40, 1, 1]), (True, [150, 40, 1, 1])], ids=["prefill, more, steps", "padded"]
)
def test_sdpa_runs_on_flash(padded, sizes):
    model, pixels = checkpoints.make_model(TOWER, **ATTENTION).to("cuda", torch.bfloat16), torch.randn(2, 3, 64, 64)
    mask = (scattered_mask(3, 192, seed=1) if padded else torch.ones(3, 192)).cuda()
    mask[:, -2:] = 1
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run_attention(model, pixels, mask, sizes)
    used = {event.key for event in profiler.key_averages() if event.key.startswith("aten::_scaled_dot_product")}
    assert used == {"aten::_scaled_dot_product_flash_attention"}


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize("padded", [False, True])
def test_fused_attention_in_bfloat16_equals_eager_in_float32(attention, padded):
    if attention == "flash_attention_2":
        pytest.importorskip("flash_attn")
    model, pixels = checkpoints.make_model(TOWER, **ATTENTION).cuda(), torch.randn(2, 3, 64, 64)
    mask = (scattered_mask(3, 192, seed=1) if padded else torch.ones(3, 192)).cuda()
    mask[:, -2:] = 1
    model.set_attn_implementation("eager")
    want = run_attention(model, pixels, mask, [192])
    model.bfloat16().set_attn_implementation(attention)
    assert model.config.vision_config._attn_implementation == model.config.llm_config._attn_implementation == attention
    for got, exact in zip(run_attention(model, pixels, mask, [150, 40, 1, 1]), want, strict=True):
        assert_relatively_close(got, exact, 3e-2)
