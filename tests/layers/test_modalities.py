"""Items of different lengths fill their placeholders in order, as one `masked_scatter` of all of them would."""

import random

import pytest
import torch

from nemotron_h_vl.layers.modalities import Modality, Placeholders

TOKEN = 7


@pytest.mark.parametrize("seed", range(20))
def test_items_of_any_lengths_fill_what_a_cache_does_not_cover(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [rng.randint(1, 5) for _ in range(rng.randint(1, 6))]
    items = [torch.randn(length, 2) for length in lengths]
    ids = torch.zeros(3 * 12, dtype=torch.long)
    ids[rng.sample(range(len(ids)), sum(lengths))] = TOKEN
    ids = ids.view(3, 12)
    want = torch.zeros(3, 12, 2).masked_scatter((ids == TOKEN)[..., None], torch.cat(items))

    def encode(indices):
        assert len(indices) <= 2
        return torch.cat([items[index] for index in indices])

    covered = rng.randint(0, 11)
    embeds = torch.zeros(3, 12 - covered, 2)
    Placeholders(Modality("sound", "clips", TOKEN, lengths, encode, items_per_call=2), ids, covered).fill(embeds)
    assert torch.equal(embeds, want[:, covered:])
