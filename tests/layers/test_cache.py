"""A cache that a failed call has changed is refused. One that it has not changed goes on."""

import copy

import pytest
import torch
from support import assert_close, parse_checkpoints, picture, text_ids
from support.decoding import STATIC, exactly

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

IDS = text_ids(1, 12)
REFUSAL = "failed or was interrupted"


@pytest.fixture
@torch.no_grad()
def cache(model):
    return model(IDS[:, :6])[CACHE_NAME]


def interrupt_once(module):
    def interrupt(*args):
        handle.remove()
        raise KeyboardInterrupt

    handle = module.register_forward_hook(interrupt)


@pytest.mark.parametrize("place", ["backbone.layers.0", "backbone.layers.5", "backbone.norm_f", "lm_head"])
@pytest.mark.parametrize("count", [1, 6])
@torch.no_grad()
def test_a_cache_is_refused_after_an_interrupted_call_until_it_is_reset(model, cache, place, count):
    interrupt_once(model.language_model.get_submodule(place))
    with pytest.raises(KeyboardInterrupt):
        model(IDS[:, 6 : 6 + count], cache=cache)
    for spoiled in (cache, copy.deepcopy(cache)):
        with pytest.raises(ValueError, match=REFUSAL):
            model(IDS[:, 6 : 6 + count], cache=spoiled)
    cache.reset()
    assert_close(model(IDS, cache=cache).logits, model(IDS).logits)


@pytest.mark.parametrize("options", [{}, STATIC, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_generate_refuses_it_too(model, cache, options):
    ids = IDS[:, :7]
    interrupt_once(model.language_model.backbone.layers[2])
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, cache=cache, **exactly(2), **options)
    with pytest.raises(ValueError, match=REFUSAL):
        model.generate(ids, cache=cache, **exactly(2), **options)


@pytest.mark.parametrize(
    "mistake",
    [{"attention_mask": torch.ones(1, 3)}, {"output_attentions": True}, {"pixel_values": torch.zeros(1, 3, 64, 64)}],
    ids=lambda mistake: next(iter(mistake)),
)
@torch.no_grad()
def test_a_refused_input_leaves_the_cache_usable(model, cache, mistake):
    with pytest.raises(ValueError, match=r"attention_mask|output_attentions|pixel_values"):
        model(IDS[:, 6:], cache=cache, **mistake)
    assert_close(model(IDS[:, 6:], cache=cache).logits, model(IDS).logits[:, 6:])


@pytest.mark.parametrize("place", ["decoder.layers.0", "lm_head"])
@torch.no_grad()
def test_parse_refuses_such_a_cache(place):
    model = parse_checkpoints.make_model()
    inputs = parse_checkpoints.make_processor()(picture(0, 30, 50), DEFAULT_PROMPT, return_tensors="pt")
    cache = model(**inputs)[CACHE_NAME]
    interrupt_once(model.get_submodule(place))
    with pytest.raises(KeyboardInterrupt):
        model(IDS, cache=cache)
    with pytest.raises(ValueError, match=REFUSAL):
        model(IDS, cache=cache)


@pytest.mark.parametrize("chunk", [2, 5])
def test_a_row_that_ends_before_the_last_chunk_keeps_its_hidden_states(model, chunk):
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, 3:] = 0
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "prefill_chunk_size": chunk}
    output = model.generate(text_ids(2, 12), attention_mask=mask, **exactly(1), **options)
    alone = model(text_ids(2, 12)[:1, :3], output_hidden_states=True)
    assert_close(torch.stack(output.hidden_states[0])[:, 0, -1], torch.stack(alone.hidden_states)[:, 0, -1])
