"""Beams and return sequences share one run of their prompt, and get the results of uncached runs."""

import pytest
import torch
from support import assert_close, count_calls, parse_checkpoints, picture, text_ids
from support.decoding import exactly, logits_of, ragged

from nemotron_h_vl import NemotronHCache
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

SAMPLES = {"do_sample": True, "num_return_sequences": 4}
BEAMS = {"num_beams": 4}


def seeded_logits(model, inputs, **options):
    torch.manual_seed(0)
    return logits_of(model, inputs, 3, **options)


@pytest.mark.parametrize("copies", [SAMPLES, BEAMS], ids=["samples", "beams"])
@pytest.mark.parametrize(("chunk", "rows"), [(None, [3, 12, 12]), (39, [3, 3, 12, 12])])
def test_each_prompt_runs_once(model, copies, chunk, rows):
    want = seeded_logits(model, ragged(model), **copies, use_cache=False)
    calls = count_calls(model.language_model.backbone.layers[0])
    assert_close(seeded_logits(model, ragged(model), **copies, prefill_chunk_size=chunk), want)
    assert calls == rows


@pytest.mark.parametrize(("cached_rows", "new", "rows"), [(1, 5, [1, 4, 4]), (4, 1, [4, 4, 4])])
@torch.no_grad()
def test_a_given_cache_is_shared_only_if_it_has_one_row_for_the_prompt(model, cached_rows, new, rows):
    starts = text_ids(cached_rows, 6)
    end = text_ids(1, new, seed=1)
    whole = torch.cat([starts, end.expand(cached_rows, -1)], dim=1)
    want = model(whole).logits[:, -1].expand(4, -1)
    cache = NemotronHCache(model.config)
    model(starts, cache=cache)
    calls = count_calls(model.language_model.backbone.layers[0])
    assert_close(seeded_logits(model, {"input_ids": whole[:1]}, **SAMPLES, cache=cache)[0], want)
    assert calls == rows


def test_the_prompts_hidden_states_and_attentions_have_a_row_for_each_copy(model):
    model.set_attn_implementation("eager")
    everything = {"output_hidden_states": True, "output_attentions": True}
    output = model.generate(text_ids(2, 9), **SAMPLES, **exactly(1), **everything, return_dict_in_generate=True)
    want = model(text_ids(2, 9).repeat_interleave(4, dim=0), **everything)
    assert_close(torch.stack(output.hidden_states[0]), torch.stack(want.hidden_states))
    assert_close(torch.stack(output.attentions[0]), torch.stack(want.attentions))


def test_beams_keep_their_rows_adapters(model):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False)).eval()
    options = BEAMS | {"adapter_names": ["default", "__base__", "default"]}
    want = seeded_logits(adapted, ragged(model), **options, use_cache=False)
    assert_close(seeded_logits(adapted, ragged(model), **options), want)


def test_each_page_runs_once():
    model = parse_checkpoints.make_model()
    pages = [picture(0, 150, 70), picture(1, 30, 50)]
    inputs = parse_checkpoints.make_processor()(pages, DEFAULT_PROMPT, return_tensors="pt")
    want = seeded_logits(model, inputs, **BEAMS, use_cache=False)
    calls = count_calls(model.decoder.layers[0])
    assert_close(seeded_logits(model, inputs, **BEAMS), want)
    assert calls == [2, 8, 8]
