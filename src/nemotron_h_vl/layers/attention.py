"""Attention through transformers' interface, for the vision encoder and the decoders alike.

Queries are (batch, heads, length, size), and keys and values (batch, key heads, keys, size). Results are
(batch, length, heads, size), with the attention weights if the implementation is `eager`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nemotron_h_vl.hf.modules import attention_implementation

Attended = tuple[Tensor, Tensor | None]


class AttentionModule(Protocol):
    """What transformers' attention functions read from the layer that calls them."""

    is_causal: bool
    attention_dropout: float
    training: bool

    @property
    def config(self) -> PreTrainedConfig: ...


def attend(module: AttentionModule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Attended:
    """Run the implementation that the module's config names."""
    function = ALL_ATTENTION_FUNCTIONS.get_interface(attention_implementation(module.config), _eager_attention)
    scaling = query.shape[-1] ** -0.5
    with flash_before_cudnn(query):
        result: Attended = function(module, query, key, value, mask, dropout=dropout_rate(module), scaling=scaling)
    return result


def dropout_rate(module: AttentionModule) -> float:
    return module.attention_dropout if module.training else 0.0


def _eager_attention(
    module: AttentionModule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scaling: float,
) -> Attended:
    group_size = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group_size, dim=1)
    value = value.repeat_interleave(group_size, dim=1)
    scores = query @ key.mT * scaling
    if mask is not None:
        scores = scores + mask
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(value.dtype)
    attended = F.dropout(weights, dropout) @ value
    return attended.transpose(1, 2), weights


@contextmanager
def flash_before_cudnn(query: Tensor) -> Iterator[None]:
    """On Hopper, SDPA prefers cuDNN, which builds a plan for every new shape: at each step of a growing cache."""
    backends = torch.backends.cuda
    is_eager_cuda = query.is_cuda and not torch.compiler.is_compiling()
    if not (is_eager_cuda and backends.cudnn_sdp_enabled() and backends.flash_sdp_enabled()):
        yield
        return
    backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(True)
