"""Attention for both towers, through transformers' attention interface and without a mask wherever possible.

Queries are (batch, heads, length, size), and keys and values (batch, key heads, keys, size). Results are
(batch, length, heads, size), with the attention weights if the implementation is `eager`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.padding import Span

Attended = tuple[Tensor, Tensor | None]
FEW_QUERIES = 4


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Attended:
    """Run the implementation that `module.config` names. `module` also has `is_causal` and `attention_dropout`."""
    implementation = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, _eager_attention)
    dropout = module.attention_dropout if module.training else 0.0
    with _flash_before_cudnn(query):
        result: Attended = implementation(
            module, query, key, value, mask, dropout=dropout, scaling=query.shape[-1] ** -0.5
        )
    return result


def attend_to_past(module: Any, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
    """A decoder's self-attention on hidden (batch, width, size), up to its output projection."""
    query, key, value = (
        projection(hidden).unflatten(-1, (-1, module.config.head_dim)).transpose(1, 2)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    if cache is not None:
        key, value = cache.append("keys", key, span), cache.append("values", value, span)
    attended, weights = attend_causally(module, query, key, value, span)
    if span.attention_weights is not None and weights is not None:
        span.attention_weights.append(weights)
    return attended.flatten(2)


def attend_causally(module: Any, query: Tensor, key: Tensor, value: Tensor, span: Span) -> Attended:
    """Each query sees the live keys up to its own. Padding follows every live query of its row, so it needs no mask.

    Keys and values may go on past the span's end.
    """
    if span.samples is not None:  # one call for each sample needs no mask, which would rule out flash
        return torch.cat(
            [_attend_by_sample(module, *row) for row in zip(query, key, value, span.sample_sizes, strict=True)]
        ), None
    is_inference = not (module.training or torch.is_grad_enabled())
    if span.row_starts is not None and span.width == 1 and is_inference and _has_flash(module, query):
        return _flash_step(query, key, value, span, span.row_starts.to(key.device)), None
    key, value = key[:, :, : span.end], value[:, :, : span.end]
    if span.row_starts is None:
        return _attend_from_end(module, query, key, value)
    if span.width == 1:
        visible = torch.arange(span.end, device=key.device) <= span.row_starts.to(key.device)
        if query.is_cpu and module.config._attn_implementation == "sdpa":
            return _grouped_sdpa(module, query, key, value, visible[:, None, None]), None
        return attend(module, query, key, value, _key_mask(module, visible, query.dtype))
    # Rows that continue from different lengths: one call each needs no mask tensor, which would rule out flash.
    rows = []
    for row, start in enumerate(span.starts):
        keys = start + span.width
        row_key, row_value = key[row, None, :, :keys], value[row, None, :, :keys]
        rows.append(_attend_from_end(module, query[row, None], row_key, row_value)[0])
    return torch.cat(rows), None


def _attend_by_sample(module: Any, query: Tensor, key: Tensor, value: Tensor, sizes: list[int]) -> Tensor:
    """For one packed row, without its batch axis."""
    samples = zip(*(x[None].split(sizes, dim=2) for x in (query, key, value)), strict=True)
    return torch.cat([_attend_from_end(module, *sample)[0] for sample in samples], dim=1)


def _attend_from_end(module: Any, query: Tensor, key: Tensor, value: Tensor) -> Attended:
    """Causal, for queries that stand at the end of the keys. SDPA's own `is_causal` would put them at the start."""
    implementation, queries, keys = module.config._attn_implementation, query.shape[2], key.shape[2]
    if queries == 1 or "flash" in implementation or (implementation == "sdpa" and queries == keys):
        return attend(module, query, key, value)
    if implementation != "sdpa":
        return attend(
            module, query, key, value, query.new_full((1, 1, queries, keys), -torch.inf).triu(keys - queries + 1)
        )
    if query.is_cpu and queries <= FEW_QUERIES:
        # Reading the keys is the cost. A group's heads become more queries of one head, which reads them once.
        mask = query.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)
        stacked = query.reshape(*key.shape[:2], -1, query.shape[3])
        attended = _grouped_sdpa(module, stacked, key, value, mask.repeat(query.shape[1] // key.shape[1], 1))
        return attended.transpose(1, 2).reshape(query.shape).transpose(1, 2), None
    if query.is_cpu:
        # With the queries reversed, each row of the mask is the one before, shifted: a view of a single vector.
        mask = F.pad(query.new_zeros(keys), (0, queries - 1), value=-torch.inf).unfold(0, keys, 1)
        return _grouped_sdpa(module, query.flip(2), key, value, mask).flip(1), None
    if _has_flash(module, query):
        return _grouped_sdpa(module, query, key, value, causal_lower_right(queries, keys)), None
    return attend(module, query, key, value, causal_lower_right(queries, keys))


def _grouped_sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Given a mask, transformers' function would copy all the keys and values for each query head."""
    dropout = module.attention_dropout if module.training else 0.0
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, enable_gqa=True).transpose(1, 2)


def _has_flash(module: Any, query: Tensor) -> bool:
    """Whether torch's own flash kernel can run this, and may stand in for the implementation."""
    if not query.is_cuda or module.config._attn_implementation == "eager":
        return False
    fits = query.dtype in (torch.bfloat16, torch.float16) and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and _runs_flash(query.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _flash_step(query: Tensor, key: Tensor, value: Tensor, span: Span, row_starts: Tensor) -> Tensor:
    """One query a row, over a length that is known only on the device. SDPA would need a mask, which rules out flash.

    Each key head of each row is a packed sequence of its own. The public `varlen_attn` lacks `seqused_k` in torch 2.11.
    """
    batch, heads, capacity, size = key.shape

    def make_bounds() -> tuple[Tensor, Tensor]:
        bounds = torch.arange(batch * heads + 1, dtype=torch.int32, device=key.device)
        return bounds, bounds * capacity

    attended: Tensor = torch.ops.aten._flash_attention_forward(
        query.reshape(batch * heads, -1, size),
        *(x.reshape(-1, 1, size) for x in (key, value)),
        *span.constant(("bounds", capacity, str(key.device)), make_bounds),
        max_q=1,
        max_k=span.end,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        seqused_k=(row_starts.int().expand(batch, heads) + 1).flatten(),
    )[0]
    return attended.reshape(batch, 1, -1, size)


def _key_mask(module: Any, visible: Tensor, dtype: torch.dtype) -> Tensor:
    """`visible` (batch, keys) in the form that the implementation takes."""
    if "flash" in module.config._attn_implementation:
        return visible
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)[:, None, None]


def _eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scaling: float
) -> Attended:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * scaling
    weights = F.softmax(scores if mask is None else scores + mask, dim=-1, dtype=torch.float32).to(value.dtype)
    return (F.dropout(weights, dropout) @ value).transpose(1, 2), weights


@contextmanager
def _flash_before_cudnn(query: Tensor) -> Iterator[None]:
    """On Hopper, SDPA prefers cuDNN, which builds a plan for every new shape: at each step of a growing cache."""
    backends = torch.backends.cuda
    avoid = query.is_cuda and not torch.compiler.is_compiling()
    if not (avoid and backends.cudnn_sdp_enabled() and backends.flash_sdp_enabled()):
        yield
        return
    backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(True)
