"""A decoder's grouped-query attention to its cache, without a mask wherever possible: a mask rules out flash.

Shapes are those of `attention`. Keys and values may go on past the span's end.
"""

from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias, causal_lower_right
from transformers import PreTrainedConfig

from nemotron_h_vl.hf.modules import attention_implementation
from nemotron_h_vl.layers.attention import Attended, attend, dropout_rate, flash_before_cudnn
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.span import Span

FEW_QUERIES = 4


class CausalAttention(nn.Module):
    """Everything up to the output projection, which the models name differently."""

    is_causal = True

    def __init__(self, config: PreTrainedConfig, bias: bool) -> None:
        super().__init__()
        self.config = config
        self.attention_dropout: float = config.attention_dropout
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_dim, bias)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * config.head_dim, bias)

    def attend_to_past(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        """(batch, width, hidden size) -> (batch, width, heads x head size)."""
        query = self._split_heads(self.q_proj(hidden))
        key = self._split_heads(self.k_proj(hidden))
        value = self._split_heads(self.v_proj(hidden))
        if cache is not None:
            key = cache.append("keys", key, span)
            value = cache.append("values", value, span)
        attended, weights = _attend_causally(self, query, key, value, span)
        if span.attentions is not None and weights is not None:
            span.attentions.append(weights)
        return attended.flatten(2)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.config.head_dim).transpose(1, 2)


def _attend_causally(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, span: Span) -> Attended:
    """Each query sees the keys up to its own. Padding follows every query that counts, so it needs no mask."""
    if span.samples is not None:
        return _attend_by_sample(module, query, key, value, span), None
    if span.row_starts is None:
        return _attend_from_end(module, query, key[:, :, : span.end], value[:, :, : span.end])
    if span.width > 1 and not span.is_static:
        return _attend_by_row(module, query, key, value, span), None
    if _has_flash_step(module, query):
        return _flash_step(query, key, value, span), None
    return _masked_step(module, query, key[:, :, : span.end], value[:, :, : span.end], span)


def _attend_by_sample(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """For packed rows, with a call for each sample."""
    rows = []
    for row, sizes in enumerate(span.sample_sizes):
        queries = query[row, None].split(sizes, dim=2)
        keys = key[row, None].split(sizes, dim=2)
        values = value[row, None].split(sizes, dim=2)
        samples = [_attend_from_end(module, *sample)[0] for sample in zip(queries, keys, values, strict=True)]
        rows.append(torch.cat(samples, dim=1))
    return torch.cat(rows)


def _attend_by_row(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """For rows that continue from different lengths, with a call for each."""
    rows = []
    for row, start in enumerate(span.starts):
        end = start + span.width
        attended, _ = _attend_from_end(module, query[row, None], key[row, None, :, :end], value[row, None, :, :end])
        rows.append(attended)
    return torch.cat(rows)


def _attend_from_end(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor) -> Attended:
    """Causal, for queries that stand at the end of the keys. SDPA's own `is_causal` would put them at the start."""
    implementation = attention_implementation(module.config)
    queries = query.shape[2]
    keys = key.shape[2]
    if queries == 1 and implementation == "sdpa" and query.is_cpu:
        return _stacked_sdpa(module, query, key, value, None), None
    if queries == 1 or "flash" in implementation or (implementation == "sdpa" and queries == keys):
        return attend(module, query, key, value)
    if implementation != "sdpa":
        return attend(module, query, key, value, _causal_mask(query, keys))
    if query.is_cpu and queries <= FEW_QUERIES:
        return _stacked_sdpa(module, query, key, value, _causal_mask(query, keys)), None
    if query.is_cpu:
        # With the queries reversed, each row of the mask is the one before, shifted: a view of a single vector.
        mask = F.pad(query.new_zeros(keys), (0, queries - 1), value=-torch.inf).unfold(0, keys, 1)
        return _grouped_sdpa(module, query.flip(2), key, value, mask).flip(1), None
    if _has_flash(module, query):
        return _grouped_sdpa(module, query, key, value, _lower_right(queries, keys)), None
    return attend(module, query, key, value, _lower_right(queries, keys))


def _causal_mask(query: Tensor, keys: int) -> Tensor:
    queries = query.shape[2]
    return query.new_full((1, 1, queries, keys), -torch.inf).triu(keys - queries + 1)


def _lower_right(queries: int, keys: int) -> CausalBias:
    """Given the sizes at once, torch would reserve 8 bytes of host memory for each query and key, and use none."""
    bias = causal_lower_right(1, 1)
    bias.seq_len_q = queries
    bias.seq_len_kv = keys
    return bias


def _masked_step(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, span: Span) -> Attended:
    """A few queries a row, after lengths that differ or are known only on the device."""
    visible = torch.arange(span.end, device=key.device) <= span.positions(key.device)[:, None, :, None]
    implementation = attention_implementation(module.config)
    if implementation == "sdpa" or "flash" in implementation:  # given a mask, the latter waits for the device
        return _stacked_sdpa(module, query, key, value, visible), None
    mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, -torch.inf)
    return attend(module, query, key, value, mask)


def _stacked_sdpa(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """For few queries, reading the keys is the cost. A group's heads become more queries of one head, to read once.

    The mask is (batch or 1, 1, queries, keys).
    """
    group_size = module.num_key_value_groups
    stacked = rearrange(query, "b (h g) q d -> b h (g q) d", g=group_size)
    if mask is not None and mask.shape[2] > 1:
        mask = mask.repeat(1, 1, group_size, 1)
    with flash_before_cudnn(query):
        attended = F.scaled_dot_product_attention(stacked, key, value, mask, dropout_rate(module))
    return rearrange(attended, "b h (g q) d -> b q (h g) d", g=group_size)


def _grouped_sdpa(module: CausalAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Given a mask, transformers' function would copy all the keys and values for each query head."""
    attended = F.scaled_dot_product_attention(query, key, value, mask, dropout_rate(module), enable_gqa=True)
    return attended.transpose(1, 2)


def _has_flash(module: CausalAttention, query: Tensor) -> bool:
    """Whether torch's own flash kernel can run this, and may stand in for the implementation."""
    if not query.is_cuda or attention_implementation(module.config) == "eager":
        return False
    head_size = query.shape[-1]
    fits = query.dtype in (torch.bfloat16, torch.float16) and head_size % 8 == 0 and head_size <= 256
    return fits and _runs_flash(query.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _has_flash_step(module: CausalAttention, query: Tensor) -> bool:
    is_inference = not (module.training or torch.is_grad_enabled())
    takes_lengths = torch.version.hip is None  # ROCm's kernel refuses `seqused_k`
    return is_inference and takes_lengths and _has_flash(module, query)


def _flash_step(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """`_masked_step` on flash, which reads each row's length on the device.

    Each key head of each row is a packed sequence of its own. The public `varlen_attn` lacks `seqused_k` in torch 2.11.
    """
    batch, heads, capacity, size = key.shape
    make_bounds = partial(_sequence_bounds, batch * heads, span.width, capacity, key.device)
    query_bounds, key_bounds = span.constants(("bounds", capacity, str(key.device)), make_bounds)
    attended, *_ = torch.ops.aten._flash_attention_forward(
        rearrange(query, "b (h g) q d -> (b h q) g d", h=heads),
        key.reshape(-1, 1, size),
        value.reshape(-1, 1, size),
        query_bounds,
        key_bounds,
        max_q=span.width,
        max_k=span.end,
        dropout_p=0.0,
        is_causal=span.width > 1,  # this kernel puts the queries at the end of the used keys
        return_debug_mask=False,
        seqused_k=span.key_lengths(heads, key.device),
    )
    by_row: Tensor = rearrange(attended, "(b h q) g d -> b q (h g) d", b=batch, h=heads)
    return by_row


def _sequence_bounds(count: int, queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    sequences = torch.arange(count + 1, dtype=torch.int32, device=device)
    return sequences * queries, sequences * keys
