"""The mask for new queries after a cache on a GPU."""

import torch
import torch.nn.functional as F
from support import assert_close

from nemotron_h_vl.layers.causal_attention import _lower_right


def test_the_mask_for_a_long_cache_takes_no_memory():
    assert _lower_right(8192, 131072).untyped_storage().nbytes() < 100


def test_the_queries_stand_at_the_end_of_the_keys():
    query, key, value = torch.randn(3, 1, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    want = F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, -4:]
    assert_close(F.scaled_dot_product_attention(query[:, :, -4:], key, value, _lower_right(4, 9)), want)
