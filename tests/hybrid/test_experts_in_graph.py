"""On a GPU, a decoding step with experts is one CUDA graph, or a warning says why not."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import assert_relatively_close, text_checkpoints, text_ids
from support.decoding import EAGER, STATIC, assert_equals_eager, logits_of
from support.modelopt_exports import make_mixed_export
from support.pretend_cuda import experts as stand_ins

from nemotron_h_vl import NemotronHForCausalLM
from nemotron_h_vl.decoding.cuda_graph import GraphStep
from nemotron_h_vl.decoding.graph_slot import slot_of

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")
SMALL = text_checkpoints.EXPERTS | {"hybrid_override_pattern": "E*"}


@pytest.fixture
def dtype(cuda, monkeypatch):
    """A real GPU's kernels take 16 bits. Their stand-ins take any."""
    if cuda is None:
        return torch.float16
    monkeypatch.setattr("nemotron_h_vl.hybrid.experts.kernels", stand_ins)
    monkeypatch.setattr("nemotron_h_vl.hybrid.expert_matrices.find_obstacle", lambda *_: None)
    return torch.float32


def assert_graph_equals_eager(model, batch=2):
    inputs = {"input_ids": text_ids(batch, 9).cuda()}
    tolerance = 1e-5 if model.dtype == torch.float32 else 0.03
    assert_relatively_close(logits_of(model, inputs, 4), logits_of(model, inputs, 4, **EAGER), tolerance)
    assert slot_of(model).step is not None


def test_the_graph_follows_new_values_and_new_tensors_of_the_experts(dtype):
    model = text_checkpoints.make_model(text_checkpoints.LATENT | {"hybrid_override_pattern": "ME*"}).to("cuda", dtype)
    mixer = model.backbone.layers[1].mixer
    assert_graph_equals_eager(model)
    for expert in mixer.experts:
        expert.down_proj.weight.data.neg_()
    mixer.gate.e_score_correction_bias[0] += 1
    assert_graph_equals_eager(model)
    assert slot_of(model).captures == 1

    mixer.experts[0].up_proj.weight.data = -mixer.experts[0].up_proj.weight.data
    assert_graph_equals_eager(model)
    assert slot_of(model).captures == 2


@pytest.mark.filterwarnings("ignore:FP8 and NVFP4")
def test_the_graph_reads_packed_experts(dtype, tmp_path):
    folder = text_checkpoints.write_published(tmp_path, SMALL, make_mixed_export(SMALL)[0])
    assert_graph_equals_eager(NemotronHForCausalLM.from_pretrained(folder).to("cuda", dtype), batch=1)


def test_adapters_on_the_experts_rule_out_the_graph_until_they_are_merged(dtype):
    torch.manual_seed(0)
    settings = LoraConfig(target_modules=["up_proj"], init_lora_weights=False, lora_alpha=1)
    model = get_peft_model(text_checkpoints.make_model(SMALL), settings).eval().to("cuda", dtype)
    with pytest.warns(UserWarning, match="routed experts have adapters .* without a CUDA graph"):
        assert_equals_eager(model, {"input_ids": text_ids(1, 9).cuda()}, 3)
    assert_graph_equals_eager(model.merge_and_unload(), batch=1)


def test_without_kernels_for_the_dtype_a_warning_says_so(cuda):
    model = text_checkpoints.make_model(SMALL).cuda()
    with pytest.warns(UserWarning, match="experts have to run in torch .*do not take torch.float32"):
        assert_equals_eager(model, {"input_ids": text_ids(1, 9).cuda()}, 3)


def test_a_graph_that_replays_wrongly_is_given_up(dtype, monkeypatch):
    monkeypatch.setattr(GraphStep, "replay", lambda step: step.outputs[-1].zero_())
    model = text_checkpoints.make_model(SMALL).to("cuda", dtype)
    with pytest.warns(UserWarning, match="A replayed step differed"):
        assert_equals_eager(model, {"input_ids": text_ids(1, 9).cuda()}, 3)


def test_the_static_step_on_a_cpu_needs_no_kernels():
    model, inputs = text_checkpoints.make_model(), {"input_ids": text_ids(2, 9)}
    assert_relatively_close(logits_of(model, inputs, 3, **STATIC), logits_of(model, inputs, 3))
