"""The contract of torch's flash kernel for packed sequences, each of which uses only the start of its keys."""

from itertools import pairwise

import torch
from einops import rearrange


def flash_attention(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, is_causal, _, *, seqused_k):
    """The query is (positions, heads, size), and the key and the value are (positions, 1, size)."""
    assert torch.version.hip is None, "ROCm's kernel refuses seqused_k"
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert query_bounds.dtype == key_bounds.dtype == seqused_k.dtype == torch.int32
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert seqused_k.is_contiguous()
    assert dropout == 0

    results = []
    sequences = zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), seqused_k.tolist(), strict=True)
    for (first_query, query_end), (first_key, key_end), used in sequences:
        queries = rearrange(query[first_query:query_end].float(), "q h d -> h q d")
        count = queries.shape[1]
        assert count <= max_q
        assert used <= min(max_k, key_end - first_key)
        scores = queries @ key[first_key : first_key + used, 0].float().T / query.shape[-1] ** 0.5
        if is_causal:  # the queries stand at the end of the used keys
            scores += torch.full((count, used), -torch.inf).triu(used - count + 1)
        attended = scores.softmax(dim=-1) @ value[first_key : first_key + used, 0].float()
        results.append(rearrange(attended, "h q d -> q h d"))
    unused_outputs = [query.new_empty(0) for _ in range(4)]
    return torch.cat(results).to(query.dtype), *unused_outputs
