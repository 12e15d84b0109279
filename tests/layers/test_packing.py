"""Packed rows equal their samples alone, and nothing crosses a boundary."""

import random

import pytest
import torch
from support import assert_close, backend_checks, checkpoints, scattered_mask, text_ids
from transformers import DataCollatorWithFlattening

from nemotron_h_vl import NemotronHCache

SIZES = [7, 1, 30, 2, 19]
MARKS = [["position_ids"], ["seq_idx"], ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("seed", range(4))
def test_logits_and_gradients_equal_those_of_separate_samples(attention, seed):
    model, rng = checkpoints.make_model(), random.Random(seed)
    model.set_attn_implementation(attention)
    sizes = [rng.choice((1, 2, 3, 15, 16, 17, 40)) for _ in range(6)]
    difference, leak = backend_checks.packing_errors(model, sizes)
    assert (difference < 1e-4, leak) == (True, 0)


@torch.no_grad()
@pytest.mark.parametrize("marks", [*MARKS, [name for marks in MARKS for name in marks]], ids=str)
def test_each_mark_of_the_flattening_collator_separates_samples(model, marks):
    samples = text_ids(1, sum(SIZES))[0].split(SIZES)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": ids} for ids in samples])
    marked = {name: batch[name] for name in marks}
    alone = [model(ids[None], labels=ids[None], num_items_in_batch=sum(SIZES) - len(SIZES)) for ids in samples]
    # The model leaves out the label at a sample's start, whether or not the collator has.
    for labels in (batch["labels"], batch["input_ids"]):
        got = model(batch["input_ids"], labels=labels, **marked)
        assert_close(got.logits, torch.cat([each.logits for each in alone], dim=1))
        assert_close(got.loss, sum(each.loss for each in alone))
    assert_close(
        model.get_output_embeddings()(model.base_model(batch["input_ids"], **marked).last_hidden_state), got.logits
    )


@torch.no_grad()
@pytest.mark.parametrize("seed", range(6))
def test_several_rows_with_masked_positions_and_reused_numbers(model, seed):
    torch.manual_seed(seed)
    ids, mask, seq_idx = text_ids(3, 50), scattered_mask(3, 50, seed).bool(), (torch.rand(3, 50) < 0.1).cumsum(1)
    got, total = model(ids, mask, labels=ids, seq_idx=1 - seq_idx % 2, num_items_in_batch=1), 0
    for row in range(3):
        for sample in seq_idx[row, mask[row]].unique():
            own = mask[row] & (seq_idx[row] == sample)
            want = model(ids[row, own][None], labels=ids[row, own][None], num_items_in_batch=1)
            assert_close(got.logits[row, own], want.logits[0])
            total += want.loss
    assert_close(got.loss / total, torch.tensor(1))


@torch.no_grad()
def test_bounds_run_over_all_rows_and_may_repeat_at_the_end(model):
    ids = text_ids(2, 10)
    got = model(ids, cu_seq_lens_q=torch.tensor([0, 4, 10, 13, 20, 20])).logits.flatten(0, 1)
    assert_close(got, torch.cat([model(each[None]).logits[0] for each in ids.flatten().split([4, 6, 3, 7])]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_cache": True}, "cannot use a cache"),
        ({"cache": "new"}, "cannot use a cache"),
        ({"seq_idx": torch.tensor([[0, 0, 0, 1]])}, "position_ids and seq_idx mark different samples"),
        ({"seq_idx": torch.zeros(4)}, r"seq_idx has shape \(4,\)"),
        ({"cu_seq_lens_k": torch.tensor([0, 2, 5])}, "must rise from 0 to the input's 4 positions"),
    ],
)
def test_what_packing_cannot_do_is_refused(model, options, message):
    options = options | ({"cache": NemotronHCache(model.config)} if "cache" in options else {})
    with pytest.raises(ValueError, match=message):
        model(text_ids(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]), **options)
