"""The hybrid stack: against transformers' own, and against itself under splitting, padding and slicing."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_close, assert_relatively_close, checkpoints, scattered_mask, text_ids

from nemotron_h_vl import NemotronHCache
from nemotron_h_vl.hybrid import modeling_nemotron_h
from nemotron_h_vl.layers import stack


def peer_of(model):
    # Release 5.17 clamps the time step to time_step_min.
    peer = transformers.NemotronHForCausalLM(transformers.NemotronHConfig(**checkpoints.LANGUAGE, time_step_min=1e-9))
    weights = model.language_model.state_dict()
    peer.load_state_dict({name.replace("backbone.", "model."): tensor for name, tensor in weights.items()})
    return peer.eval()


def test_logits_loss_and_gradients_equal_transformers_nemotron_h(model):
    peer, ids = peer_of(model), text_ids(2, 53)
    got, want = model(ids, labels=ids), peer(ids, labels=ids, use_cache=False)
    assert_close(got.logits, want.logits)
    assert_close(got.loss, want.loss)
    (got.loss + want.loss).backward()
    for name, parameter in model.language_model.named_parameters():
        assert_relatively_close(parameter.grad, peer.get_parameter(name.replace("backbone.", "model.")).grad)


@torch.no_grad()
def test_the_time_step_limit_holds_in_prefill_and_decoding(model):
    limited, ids = checkpoints.make_model(time_step_limit=(0.1, 0.1)), text_ids(1, 20)
    for mixer in (layer.mixer for layer in model.language_model.backbone.layers if hasattr(layer.mixer, "dt_bias")):
        mixer.in_proj.weight[-len(mixer.dt_bias) :] = 0  # a time step of 0.1 everywhere, without a limit
        mixer.dt_bias.fill_(math.log(math.expm1(0.1)))
    assert_close(run_in_pieces(limited, ids, [15, 1, 1, 3]), model(ids).logits)


def run_in_pieces(model, ids, sizes, mask=None):
    cache, logits = NemotronHCache(model.config), []
    for piece in ids.split(sizes, dim=1):
        seen = None if mask is None else mask[:, : cache.get_seq_length() + piece.shape[1]]
        logits.append(model(piece, attention_mask=seen, past_key_values=cache).logits)
    return torch.cat(logits, dim=1)


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_prompt_split_at_any_position_equals_the_whole(model, attention):
    model.set_attn_implementation(attention)
    ids = text_ids(2, 37)
    want = model(ids, use_cache=False).logits
    for sizes in [[at, 37 - at] for at in range(1, 37)] + [[1] * 37]:
        assert_close(run_in_pieces(model, ids, sizes), want)


def flash_contract(module, query, key, value, mask, dropout, scaling):
    """What flash attention computes: a mask is (batch, keys), and causal queries stand at the end of the keys."""
    queries, keys = query.shape[2], key.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if module.is_causal else keys)
    if mask is not None:
        assert (mask.shape, queries) == ((len(key), keys), 1)
        visible = visible & mask[:, None, None]
    attended = F.scaled_dot_product_attention(query, key, value, visible, scale=scaling, enable_gqa=True)
    return attended.transpose(1, 2), None


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize("seed", range(8))
def test_masked_positions_are_ignored_however_the_input_is_cut(model, monkeypatch, attention, seed):
    ids, mask = text_ids(4, 45, seed), scattered_mask(4, 45, seed)
    alone = [model(row[unmasked.bool()][None]).logits[0] for row, unmasked in zip(ids, mask, strict=True)]

    monkeypatch.setattr(stack, "TOKENS_PER_SLICE", [8192, 28][seed % 2])
    monkeypatch.setattr("nemotron_h_vl.layers.cache.MIN_SPARE_POSITIONS", 2)
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(functions._local_mapping, "flash_attention_2", flash_contract)
    model.config._attn_implementation = attention
    cuts = [seed + 1, 1, 1, 20, 1, 2, 19 - seed]
    for logits in (model(ids, mask, use_cache=False).logits, run_in_pieces(model, ids, cuts, mask)):
        for row, unmasked, want in zip(logits, mask, alone, strict=True):
            assert_close(row[unmasked.bool()], want)
            assert_close(row[-1], want[-1])


@torch.no_grad()
def test_what_stands_in_a_masked_position_does_not_matter(model):
    embeds, mask = torch.randn(2, 9, 64), torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0, 0], [1] * 9])
    poisoned = embeds.where(mask[..., None].bool(), torch.nan)
    want = model(inputs_embeds=embeds, attention_mask=mask).logits
    assert torch.equal(model(inputs_embeds=poisoned, attention_mask=mask).logits, want)


def test_loss_and_gradients_of_a_padded_batch_equal_those_of_its_rows(model):
    ids, mask = text_ids(3, 30), scattered_mask(3, 30, seed=4)
    rows = [row[unmasked.bool()][None] for row, unmasked in zip(ids, mask, strict=True)]
    want = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows) / (mask.sum() - len(rows))
    got, parameters = model(ids, mask, labels=ids).loss, list(model.language_model.parameters())
    assert_close(got, want)
    for one, other in zip(torch.autograd.grad(got, parameters), torch.autograd.grad(want, parameters), strict=True):
        assert_relatively_close(one, other)


def test_gradients_flow_through_the_cache(model):
    ids, parameters = text_ids(1, 24), list(model.language_model.parameters())
    got, want = run_in_pieces(model, ids, [20, 1, 3])[0, -1, 50], model(ids).logits[0, -1, 50]
    for one, other in zip(torch.autograd.grad(got, parameters), torch.autograd.grad(want, parameters), strict=True):
        assert_relatively_close(one, other)


@torch.no_grad()
def test_a_long_input_runs_in_slices(model, monkeypatch):
    ids, widths = text_ids(2, 25), []
    want = model(ids, output_hidden_states=True).hidden_states
    monkeypatch.setattr(stack, "TOKENS_PER_SLICE", 20)
    model.language_model.backbone.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert_close(torch.stack(model(ids, output_hidden_states=True).hidden_states), torch.stack(want))
    assert widths == [10, 10, 5]


@torch.no_grad()
def test_decoding_updates_the_cache_in_place_and_keeps_a_float32_state(model):
    model, cache = model.bfloat16(), NemotronHCache(model.config)
    model(text_ids(2, 9), past_key_values=cache)
    before = [(name, tensor.data_ptr()) for layer in cache.layers for name, tensor in layer.tensors.items()]
    model(text_ids(2, 1), cache=cache)
    after = [(name, tensor) for layer in cache.layers for name, tensor in layer.tensors.items()]
    assert [(name, tensor.data_ptr()) for name, tensor in after] == before
    assert {(name, tensor.dtype) for name, tensor in after} == {
        ("state", torch.float32),
        *((name, torch.bfloat16) for name in ("history", "keys", "values")),
    }


@torch.no_grad()
def test_a_cache_can_be_copied_repeated_narrowed_and_reset(model):
    ids, mask, cache = text_ids(2, 12), scattered_mask(2, 12, seed=1), NemotronHCache(model.config)
    mask[:, -2:] = 1
    want = model(ids, mask).logits[:, -2:]
    model(ids[:, :-2], mask[:, :-2], cache=cache)
    other, rows = copy.deepcopy(cache), torch.tensor([1, 0, 1])
    other.batch_repeat_interleave(2)
    other.batch_select_indices(torch.tensor([3, 1, 2]))
    assert_close(model(ids[rows, -2:], mask[rows], cache=other).logits, want[rows])
    assert_close(model(ids[:, -2:], mask, cache=cache).logits, want)
    cache.reset()
    assert_close(model(ids[:1], mask[:1], cache=cache).logits[:, -2:], want[:1])


@torch.no_grad()
def test_hidden_states_and_attentions_equal_transformers_nemotron_h(model):
    peer, ids = peer_of(model), text_ids(1, 11)
    for each in (model, peer):
        each.set_attn_implementation("eager")
    got, want = (each(ids, output_hidden_states=True, output_attentions=True) for each in (model, peer))
    assert_close(torch.stack(got.hidden_states), torch.stack(want.hidden_states))
    assert_close(torch.stack(got.attentions), torch.stack(want.attentions))


@torch.no_grad()
def test_logits_to_keep_and_tuple_output(model):
    ids = text_ids(2, 9)
    want = model(ids).logits
    assert_close(model(ids, logits_to_keep=3).logits, want[:, -3:])
    assert_close(model(ids, logits_to_keep=torch.tensor([0, 4]), return_dict=False)[0], want[:, [0, 4]])


def test_rms_norm_rounds_once():
    torch.manual_seed(0)
    norm, x = modeling_nemotron_h.RMSNorm(64, 1e-5).bfloat16(), torch.randn(20, 64).bfloat16()
    torch.nn.init.normal_(norm.weight)
    want = x.double() / (x.double().square().mean(1, keepdim=True) + 1e-5).sqrt() * norm.weight
    assert torch.equal(norm(x), want.bfloat16())


@torch.no_grad()
def test_residual_in_fp32():
    output = checkpoints.make_model(residual_in_fp32=True).bfloat16()(text_ids(1, 5), output_hidden_states=True)
    assert [state.dtype for state in output.hidden_states] == [torch.float32] * 8 + [torch.bfloat16]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attention_mask": torch.ones(1, 9)}, ValueError, r"\(1, 9\), but it must be \(1, 4\)"),
        ({"past_key_values": transformers.DynamicCache()}, TypeError, "not a DynamicCache"),
        ({"output_attentions": True}, ValueError, "eager"),
        ({"labels": text_ids(1, 3)}, ValueError, r"labels has shape \(1, 3\)"),
        ({"token_type_ids": torch.zeros(1, 4)}, TypeError, "token_type_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        model(text_ids(1, 4), **options)
