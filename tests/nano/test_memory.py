"""Working memory does not grow with the input. It is counted tensor by tensor, so the figures are exact."""

import pytest
import torch
from support import PeakMemory, assert_close, checkpoints, clip, scattered_mask, text_ids

from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronHCache
from nemotron_h_vl.layers import stack


@pytest.fixture
def model(monkeypatch):
    """With small slices, and keys and values that are as small a part of a token's activations as in the 12B model."""
    monkeypatch.setattr(stack, "TOKENS_PER_SLICE", 256)
    monkeypatch.setattr(NemotronH_Nano_VL_V2, "tiles_per_call", 16)
    encoder = checkpoints.TINY_TOWER | {"intermediate_size": 1024}
    return checkpoints.make_model(encoder, hybrid_override_pattern="M*-", head_dim=8, num_attention_heads=10)


def working_memory(model, input_ids, **inputs):
    """The peak of `generate`, less the cache and the prompt's embeddings."""
    cache = NemotronHCache(model.config)
    with PeakMemory() as memory:
        model.generate(input_ids, **inputs, cache=cache, max_new_tokens=2)
    cached = sum(tensor.nbytes for layer in cache.layers for tensor in layer.tensors.values())
    return memory.peak - cached - input_ids.numel() * model.config.llm_config.hidden_size * 4


@pytest.mark.parametrize("padded", [False, True])
def test_a_prompt_ten_times_as_long_needs_at_most_a_fifth_more(model, padded):
    def measure(length):
        mask = torch.ones(2, length, dtype=torch.long)
        mask[0, : length // 3] = not padded
        return working_memory(model, text_ids(2, length), attention_mask=mask)

    assert measure(1280) <= 1.2 * measure(128)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_ten_times_the_frames_need_at_most_a_fifth_more(model, processor, rate):
    def measure(frames):
        inputs = processor(text="<video>", videos=[clip(0, 64, 64, frames)], max_frames=frames, return_tensors="pt")
        return working_memory(model, **inputs, video_pruning_rate=rate)

    assert measure(160) <= 1.2 * measure(16)


@torch.no_grad()
@pytest.mark.parametrize("rate", [0.0, 0.6])
def test_groups_of_frames_give_the_result_of_all_at_once(model, processor, rate):
    inputs = processor(text="<video>, <video>", videos=[clip(0, 64, 64, 7), clip(1, 64, 64, 5)], return_tensors="pt")
    want = model(**inputs, video_pruning_rate=rate).logits
    model.tiles_per_call = 3
    assert_close(model(**inputs, video_pruning_rate=rate).logits, want)


@torch.no_grad()
@pytest.mark.parametrize("keep", [1, 7, 100, 500])
@pytest.mark.parametrize("padded", [False, True])
def test_the_last_logits_of_a_sliced_input_are_those_of_the_whole(model, keep, padded):
    ids, mask = text_ids(3, 260), scattered_mask(3, 260, seed=keep) if padded else None
    with torch.enable_grad():  # which runs it whole
        want = model(ids, mask).logits[:, -keep:]
    assert_close(model(ids, mask, logits_to_keep=keep).logits, want)


@torch.no_grad()
def test_the_callers_embeddings_are_not_written_to(model, processor):
    inputs = processor(text="<video>", videos=[clip(0, 64, 64, 2)], return_tensors="pt")
    embeds = model.get_input_embeddings()(inputs.input_ids)
    assert_close(model(**inputs, inputs_embeds=embeds).logits, model(**inputs).logits)
    assert torch.equal(embeds, model.get_input_embeddings()(inputs.input_ids))
