"""A kept graph is never replayed when it is stale, and what cannot be captured runs eagerly, with one warning."""

import copy
import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import assert_close, checkpoints
from support.decoding import EAGER, assert_equals_eager, at_each_step, logits_of, ragged
from support.pretend_cuda import pretend_in_this_thread
from torch import nn

from nemotron_h_vl.decoding.cuda_graph import GraphStep
from nemotron_h_vl.decoding.graph_slot import slot_of
from nemotron_h_vl.decoding.runners import NO_GRAPH_VARIABLE

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")


@pytest.fixture
def model(cuda):
    return checkpoints.make_model(hybrid_override_pattern="M*-").cuda()


@pytest.fixture
def adapted(cuda):
    """With the LoRA adapters "default" and "other"."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["in_proj", "q_proj"], init_lora_weights=False, lora_dropout=0.1)
    model = peft.get_peft_model(checkpoints.make_model(hybrid_override_pattern="M*-"), settings)
    model.add_adapter("other", settings)
    return model.cuda().eval()


def mlp_of(model):
    return model.language_model.backbone.layers[2].mixer


def replace_a_weight(model):
    mlp_of(model).up_proj.weight = nn.Parameter(mlp_of(model).up_proj.weight * 2)


def replace_a_weights_data(model):
    mlp_of(model).up_proj.weight.data = mlp_of(model).up_proj.weight.data * 2


def replace_a_module(model):
    mlp_of(model).activation = nn.Tanh().eval()


def change_a_modules_setting(model):
    model.language_model.backbone.norm_f.eps = 5.0


def change_the_config(model):
    model.config.llm_config.time_step_limit = (0.5, 1.0)


def change_the_attention(model):
    model.set_attn_implementation("eager")


@pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        replace_a_weights_data,
        replace_a_module,
        change_a_modules_setting,
        change_the_config,
        change_the_attention,
    ],
)
def test_a_change_that_the_graph_has_built_in_makes_a_new_one(model, change):
    logits_of(model, ragged(model))
    change(model)
    assert_equals_eager(model, ragged(model))
    assert slot_of(model).captures == 2


def test_a_graph_from_inference_mode_is_not_used_outside_it(model):
    with torch.inference_mode():
        assert_equals_eager(model, ragged(model))
    assert_equals_eager(model, ragged(model))


@pytest.mark.parametrize(
    "release",
    [nn.Module.cpu, nn.Module.half, nn.Module.train, lambda model: model.release_cuda_graph()],
    ids=["cpu", "half", "train", "release_cuda_graph"],
)
def test_the_graph_and_its_buffers_are_freed_at_once(model, release):
    logits_of(model, ragged(model))
    state = weakref.ref(slot_of(model).step.buffers.layers[0].tensors["state"])
    gc.disable()
    try:
        release(model)
        assert state() is None
    finally:
        gc.enable()


def test_a_release_during_a_call_takes_effect_after_it(model):
    release = at_each_step(model.release_cuda_graph)
    assert_equals_eager(model, ragged(model), logits_processor=release)
    assert slot_of(model).captures == 1
    assert slot_of(model).step is None


def test_a_copy_of_the_model_starts_without_a_graph(model):
    want = logits_of(model, ragged(model))
    twin = copy.deepcopy(model)
    assert slot_of(twin).step is None
    assert_close(logits_of(twin, ragged(twin)), want)


def test_adapters_are_captured_once_and_again_after_each_switch(adapted):
    inputs = ragged(adapted)
    results = [assert_equals_eager(adapted, inputs, 3)]
    assert_equals_eager(adapted, inputs, 3)
    assert slot_of(adapted).captures == 1

    with adapted.disable_adapter():
        results.append(assert_equals_eager(adapted, inputs, 3))
    adapted.set_adapter("other")
    results.append(assert_equals_eager(adapted, inputs, 3))
    adapted.merge_adapter()
    assert_close(assert_equals_eager(adapted, inputs, 3), results[-1])
    assert len({float(logits.sum()) for logits in results}) == 3


def test_an_adapter_for_each_row_runs_eagerly(adapted):
    logits_of(adapted, ragged(adapted))
    with pytest.warns(UserWarning, match="adapter_names.*without a CUDA graph"):
        assert_equals_eager(adapted, ragged(adapted), adapter_names=["other", "__base__", "default"])


class ReadsAValue(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


def add_a_hook(model):
    mlp_of(model).register_forward_hook(lambda module, args, output: output / output.abs().max().item())


def replace_a_forward(model):
    mlp_of(model).activation.forward = ReadsAValue().forward


def add_an_unknown_module(model):
    mlp_of(model).activation = ReadsAValue()


@pytest.mark.parametrize(
    ("obstruct", "cause"),
    [
        (add_a_hook, "hook"),
        (replace_a_forward, "hook"),
        (add_an_unknown_module, "ReadsAValue"),
        (nn.Module.train, "training mode"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_so_once(model, obstruct, cause):
    logits_of(model, ragged(model))
    obstruct(model)
    with pytest.warns(UserWarning, match=f"{cause}.*without a CUDA graph"):
        logits_of(model, ragged(model))
    assert_equals_eager(model, ragged(model))
    assert slot_of(model).captures == 1


@pytest.mark.parametrize("options", [EAGER, {"cache_implementation": "dynamic"}, {"use_cache": False}], ids=str)
def test_an_option_switches_the_graph_off(model, options):
    logits_of(model, ragged(model), **options)
    assert slot_of(model).captures == 0


def test_the_environment_switches_the_graph_off(model, monkeypatch):
    monkeypatch.setenv(NO_GRAPH_VARIABLE, "1")
    logits_of(model, ragged(model))
    assert slot_of(model).captures == 0


def test_a_second_thread_decodes_eagerly_while_the_first_has_the_graph(model, cuda):
    results = []

    def decode():
        with nullcontext() if cuda is None else pretend_in_this_thread(cuda):
            results.append(logits_of(model, ragged(model, 20), 3))

    def decode_in_a_thread():
        thread = threading.Thread(target=decode)
        thread.start()
        thread.join()

    with pytest.warns(UserWarning, match="Another call.*without a CUDA graph"):
        got = logits_of(model, ragged(model), 3, logits_processor=at_each_step(decode_in_a_thread))
    assert_close(got, logits_of(model, ragged(model), 3, **EAGER))
    assert_close(torch.stack(results), logits_of(model, ragged(model, 20), 3, **EAGER).expand(3, -1, -1, -1))
    assert slot_of(model).captures == 1


def forget_the_input(step):
    step.embeds.zero_()
    step.graph.replay()


def spoil_the_state(step):
    step.graph.replay()
    step.buffers.layers[0].tensors["state"].zero_()


@pytest.mark.parametrize("replay", [forget_the_input, spoil_the_state])
def test_a_graph_whose_first_replay_is_wrong_is_not_used(model, monkeypatch, replay):
    monkeypatch.setattr(GraphStep, "replay", replay)
    with pytest.warns(UserWarning, match="replayed step differed.*without a CUDA graph"):
        assert_equals_eager(model, ragged(model))
    assert_equals_eager(model, ragged(model))
    assert slot_of(model).captures == 1


def test_without_memory_for_the_buffers_the_call_goes_on_eagerly(model, monkeypatch):
    def refuse(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GraphStep, "__init__", refuse)
    with pytest.warns(UserWarning, match="no room.*without a CUDA graph"):
        assert_equals_eager(model, ragged(model))
