"""Parse's decoder: causal over the page's visual rows and then the text, with no position encoding."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from nemotron_h_vl.layers.attention import attend_to_past
from nemotron_h_vl.layers.cache import LayerCache, LiveCache
from nemotron_h_vl.layers.padding import Compaction, Span
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseTextConfig


class ParseCache(LiveCache):
    """It holds the visual rows too, but `get_seq_length` counts the text alone, as `attention_mask` does."""

    def end_call(self, length: int, lengths: Sequence[int]) -> None:
        """Record a call on `length` positions of text, which added `lengths[i]` live ones to row i."""
        self.positions_seen += length
        self.live_lengths = [start + live for start, live in zip(self.starts(len(lengths)), lengths, strict=True)]

    @property
    def is_croppable(self) -> bool:
        return False


class ScaledEmbedding(nn.Embedding):
    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__(config.vocab_size, config.d_model)
        self.embed_scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class SelfAttention(nn.Module):
    is_causal = True

    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__()
        self.config, self.attention_dropout = config, config.attention_dropout
        self.num_key_value_groups = config.decoder_attention_heads // config.self_attention_kv_heads
        width, keys = config.d_model, config.self_attention_kv_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = nn.Linear(width, width), nn.Linear(width, keys), nn.Linear(width, keys)
        self.out_proj = nn.Linear(width, width)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        output: Tensor = self.out_proj(attend_to_past(self, hidden, span, cache))
        return output


class ParseDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__()
        self.config = config
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(config.d_model), SelfAttention(config)
        self.final_layer_norm, self.activation = nn.LayerNorm(config.d_model), ACT2FN[config.activation_function]
        self.fc1 = nn.Linear(config.d_model, config.decoder_ffn_dim)
        self.fc2 = nn.Linear(config.decoder_ffn_dim, config.d_model)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        hidden = hidden + self._drop(self.self_attn(self.self_attn_layer_norm(hidden), span, cache))
        inner = self._drop(self.activation(self.fc1(self.final_layer_norm(hidden))), "activation_dropout")
        return hidden + self._drop(self.fc2(inner))

    def _drop(self, x: Tensor, rate: str = "dropout") -> Tensor:
        return F.dropout(x, getattr(self.config, rate)) if self.training else x


class ParseDecoder(PreTrainedModel):
    config: NemotronParseTextConfig
    _no_split_modules = ("ParseDecoderLayer",)  # type: ignore[assignment]
    _supports_sdpa = _supports_flash_attn = supports_gradient_checkpointing = True

    def __init__(self, config: NemotronParseTextConfig, extra_heads: int) -> None:
        super().__init__(config)
        width = config.d_model
        self.embed_tokens, self.layernorm_embedding = ScaledEmbedding(config), nn.LayerNorm(width)
        self.layers = nn.ModuleList(ParseDecoderLayer(config) for _ in range(config.decoder_layers))
        self.layer_norm = nn.LayerNorm(width)
        self.extra_proj = nn.ModuleList(nn.Linear(width, width) for _ in range(extra_heads))
        self.extra_heads = nn.ModuleList(nn.Linear(width, width) for _ in range(extra_heads))
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self, embeds: Tensor, live: Tensor | None, length: int, cache: ParseCache | None, every_layer: bool = False
    ) -> list[Tensor]:
        """The input of every layer, if asked for, and then the normalised output, for the last `length` positions.

        Those are the text. `live` (batch, positions) is None if all are; a masked one repeats the last live one.
        """
        batch, total, _ = embeds.shape
        rows = Compaction(live, batch, total)
        span = Span([0] * batch if cache is None else cache.starts(batch), rows.lengths, rows.width, embeds.device)
        hidden, states = self.layernorm_embedding(rows.compact(embeds, 0, rows.width)), []
        hidden = F.dropout(hidden, self.config.dropout, self.training)
        with fast_products(hidden):
            for index, layer in enumerate(self.layers):
                states += [hidden] * every_layer
                hidden = layer(hidden, span, None if cache is None else cache.layers[index])
        states.append(self.layer_norm(hidden))
        if cache is not None:
            cache.end_call(length, rows.lengths)
        if live is None:
            return [state[:, -length:] for state in states]
        results = [state.new_zeros(batch, length, state.shape[2]) for state in states]
        for state, result in zip(states, results, strict=True):
            rows.restore(state, 0, result)
        return results

    def look_ahead(self, hidden: Tensor, next_embeds: Tensor) -> Tensor:
        """The multi-token prediction head: from a state and the token that it chose, a guess at the next state."""
        guess: Tensor = self.extra_heads[0](hidden + self.extra_proj[0](next_embeds).to(hidden.device))
        return guess
