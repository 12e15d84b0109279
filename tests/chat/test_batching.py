import random

import pytest

from nemotron_h_vl.chat.batching import Batcher


@pytest.mark.parametrize("seed", range(5))
def test_every_item_comes_once_among_its_like_and_little_waits(seed):
    rng = random.Random(seed)
    items = [(number, round(10 ** rng.uniform(0, 3.2)), rng.choice("ab")) for number in range(500)]
    batcher = Batcher(most_rows=8, most_tokens=1000)
    batches = []
    for item in items:
        batcher.add(item, *item[1:])
        batches += iter(batcher.take, [])
        assert item[0] + 1 - sum(map(len, batches)) < 3 * 8
    batches += iter(lambda: batcher.take(is_last=True), [])

    assert sorted(item for batch in batches for item in batch) == items
    for batch in batches:
        _, lengths, kinds = zip(*batch, strict=True)
        assert len(set(kinds)) == 1
        assert max(lengths) <= 1.25 * min(lengths)
        assert len(batch) == 1 or len(batch) * max(lengths) <= 1000


def test_two_sizes_that_alternate_give_full_batches():
    batcher = Batcher(most_rows=4, most_tokens=1000)
    batches = []
    for length in [10, 100] * 4:
        batcher.add(length, length)
        batches += iter(batcher.take, [])
    assert batches == [[10] * 4, [100] * 4]
