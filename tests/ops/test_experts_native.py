"""The CPU's kernels for one token's router and experts, against float64 and against the experts as modules."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from support import assert_relatively_close, count_calls, text_checkpoints
from support.modelopt_exports import quantize

from nemotron_h_vl import NemotronHConfig
from nemotron_h_vl.hybrid.experts import ExpertMixer
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.ops import experts_native, native_library
from nemotron_h_vl.quantization.linear import PackedLinear

pytestmark = pytest.mark.skipif(not native_library.has_kernels(), reason="needs the CPU kernels")
SIZES = text_checkpoints.EXPERTS | {"hidden_size": 528, "n_routed_experts": 5}  # no whole number of the kernels' blocks
STEP = Span([0], [1], 1, torch.device("cpu"))


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def call_kernel(name, *arguments):
        calls.append(name)
        native_library.call_kernel(name, *arguments)

    monkeypatch.setattr(experts_native, "call_kernel", call_kernel)
    return calls


def make_mixer(sizes=SIZES):
    mixer = ExpertMixer(NemotronHConfig(**sizes))
    mixer.load_state_dict(text_checkpoints.expert_layer(sizes, torch.Generator().manual_seed(0)))
    return mixer.eval()


def pack(mixer, exact):
    """As Nano Omni's export. `exact` gets the decoded values."""
    for name, layer in list(mixer.named_modules()):
        if name.endswith(("up_proj", "down_proj")):
            tensors, decoded = quantize(layer.weight.float(), "FP8" if "shared" in name else "NVFP4")
            packed = PackedLinear(layer, set(tensors) - {"weight"})
            packed.load_state_dict(tensors)
            mixer.set_submodule(name, packed)
            exact.get_submodule(name).weight.copy_(decoded)


def tokens(dtype=torch.float32):
    return torch.randn(4, 1, 1, 528, generator=torch.Generator().manual_seed(1)).to(dtype)


@torch.no_grad()
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "changes"),
    [
        (torch.float32, 1e-5, {"norm_topk_prob": False}),
        (torch.float32, 1e-5, {"moe_latent_size": 512}),
        (torch.bfloat16, 0.015, {}),
    ],
)
def test_a_token_equals_float64(kernel_calls, dtype, tolerance, changes, is_packed):
    mixer = make_mixer(SIZES | changes).to(dtype)
    exact = copy.deepcopy(mixer).double()
    if is_packed:
        pack(mixer, exact)
    for x in tokens(dtype):
        assert_relatively_close(mixer(x, STEP, None), exact(x.double(), STEP, None), tolerance)
    assert kernel_calls == ["route", "mix_experts", "mix_experts"] * 4


@torch.no_grad()
def test_hooks_adapters_and_strided_weights_are_not_skipped(kernel_calls):
    torch.manual_seed(0)
    hooked, adapted, strided = (make_mixer() for _ in range(3))
    seen = [count_calls(expert.down_proj) for expert in (*hooked.experts, hooked.shared_experts)]
    inject_adapter_in_model(LoraConfig(target_modules=["up_proj"], init_lora_weights=False), adapted).eval()
    for expert in (*strided.experts, strided.shared_experts):
        expert.up_proj.weight.data = expert.up_proj.weight.T.contiguous().T
    x = tokens()[0]
    for mixer in (hooked, adapted, strided):
        assert_relatively_close(mixer(x, STEP, None), mixer.double()(x.double(), STEP, None), 1e-5)
    assert sum(map(len, seen)) == 2 * (3 + 1)
    assert kernel_calls == ["route"] * 3


@torch.no_grad()
def test_a_nan_spreads_to_the_result_and_names_no_expert_twice():
    mixer, x = make_mixer(), torch.full((1, 1, 528), torch.nan)
    assert len(set(mixer.gate(x[0])[0][0].tolist())) == 3
    assert mixer(x, STEP, None).isnan().all()
