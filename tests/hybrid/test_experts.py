"""The expert layer: against transformers' own, and against itself under padding, packing and caching."""

import pytest
import torch
import transformers
from support import assert_close, assert_relatively_close, count_calls, scattered_mask, text_checkpoints, text_ids

from nemotron_h_vl import NemotronHCache

FORMS = {"plain": text_checkpoints.EXPERTS, "latent": text_checkpoints.LATENT}
BIAS = "backbone.layers.1.mixer.gate.e_score_correction_bias"


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture
def model(form):
    return text_checkpoints.make_model(form)


def as_transformers_holds(tensors):
    """It stacks a layer's experts into one tensor for each projection."""
    plain, stacks = {}, {}
    for name, tensor in tensors.items():
        layer, is_expert, rest = name.replace("backbone.", "model.").partition(".experts.")
        if is_expert:
            stacks.setdefault(f"{layer}.experts.{rest.split('.')[1]}", []).append(tensor)
        else:
            plain[layer] = tensor
    return plain | {name: torch.stack(stack) for name, stack in stacks.items()}


def test_logits_and_gradients_equal_transformers_nemotron_h(model, form):
    config = transformers.NemotronHConfig(**form, time_step_min=1e-9)
    peer, ids = transformers.NemotronHForCausalLM(config).eval(), text_ids(2, 19)
    peer.load_state_dict(as_transformers_holds(model.state_dict()))
    got, want = model(ids, labels=ids), peer(ids, labels=ids, use_cache=False)
    assert_close(got.logits, want.logits)
    (got.loss + want.loss).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name, gradient in as_transformers_holds(gradients).items():
        assert_relatively_close(gradient, peer.get_parameter(name).grad)


@torch.no_grad()
def test_padded_packed_and_cached_rows_equal_the_row_alone(model):
    ids, mask = text_ids(3, 20), scattered_mask(3, 20, seed=2)
    mask[:, -1] = 1
    rows = [row[unmasked.bool()] for row, unmasked in zip(ids, mask, strict=True)]
    want = torch.cat([model(row[None], use_cache=False).logits[0] for row in rows])

    cache = NemotronHCache(model.config)
    pieces = [model(ids[:, :-1], mask[:, :-1], cache=cache).logits, model(ids[:, -1:], mask, cache=cache).logits]
    assert_close(torch.cat(pieces, dim=1)[mask.bool()], want)
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    assert_close(model(torch.cat(rows)[None], position_ids=positions[None]).logits[0], want)


@torch.no_grad()
def test_a_step_reads_only_the_chosen_experts(model):
    ids, mixer = text_ids(1, 1), model.backbone.layers[1].mixer
    routes = []
    mixer.gate.register_forward_hook(lambda _, args, output: routes.append(output[0][0].tolist()))
    calls = [count_calls(expert.up_proj) for expert in mixer.experts]
    model(ids)
    assert calls == [[1] if index in routes[0] else [] for index in range(8)]


def test_experts_that_no_token_chose_get_a_gradient_of_zeros(model):
    model.train()(text_ids(1, 2), labels=text_ids(1, 2)).loss.backward()
    experts = model.backbone.layers[1].mixer.experts
    assert sum(bool(expert.up_proj.weight.grad.any()) for expert in experts) == 3


def test_the_routers_bias_stays_float32_through_casting_saving_and_loading(model, form, tmp_path):
    want = model.get_buffer(BIAS).clone()
    model.bfloat16().save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    assert torch.equal(loaded.get_buffer(BIAS), want)
    assert loaded.state_dict().keys() == text_checkpoints.make_weights(form).keys()
