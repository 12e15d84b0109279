"""Parse's decoder: causal over the page's visual rows and then the text, with no position encoding."""

import math

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from nemotron_h_vl.decoding.graph_slot import CapturableDecoder
from nemotron_h_vl.decoding.rollback import RollbackCache
from nemotron_h_vl.hf.distributed import is_sharded
from nemotron_h_vl.hf.modules import make_activation
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import DecoderCache, LayerCache
from nemotron_h_vl.layers.causal_attention import CausalAttention
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.layers.stack import Runner, StackCall, run_eagerly
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseTextConfig


class ParseCache(RollbackCache):
    """It holds the visual rows too, but `get_seq_length` counts the text alone, as `attention_mask` does."""


class ScaledEmbedding(nn.Embedding):
    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__(config.vocab_size, config.d_model)
        self.embed_scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class SelfAttention(CausalAttention):
    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__(config, bias=True)
        self.out_proj = nn.Linear(config.d_model, config.d_model)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        output: Tensor = self.out_proj(self.attend_to_past(hidden, span, cache))
        return output


class ParseDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: NemotronParseTextConfig) -> None:
        super().__init__()
        self.config = config
        self.self_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.self_attn = SelfAttention(config)
        self.final_layer_norm = nn.LayerNorm(config.d_model)
        self.activation = make_activation(config.activation_function)
        self.fc1 = nn.Linear(config.d_model, config.decoder_ffn_dim)
        self.fc2 = nn.Linear(config.decoder_ffn_dim, config.d_model)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        attended = self.self_attn(self.self_attn_layer_norm(hidden), span, cache)
        hidden = hidden + self._dropout(attended, self.config.dropout)
        inner = self.activation(self.fc1(self.final_layer_norm(hidden)))
        update = self.fc2(self._dropout(inner, self.config.activation_dropout))
        return hidden + self._dropout(update, self.config.dropout)

    def _dropout(self, x: Tensor, rate: float) -> Tensor:
        return F.dropout(x, rate) if self.training else x


class ParseDecoder(CapturableDecoder, PreTrainedModel):
    config: NemotronParseTextConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ("ParseDecoderLayer",)  # type: ignore[assignment]
    _supports_sdpa = True
    _supports_flash_attn = True

    def __init__(self, config: NemotronParseTextConfig, extra_heads: int) -> None:
        super().__init__(config)
        width = config.d_model
        self.embed_tokens = ScaledEmbedding(config)
        self.layernorm_embedding = nn.LayerNorm(width)
        self.layers = nn.ModuleList(ParseDecoderLayer(config) for _ in range(config.decoder_layers))
        self.layer_norm = nn.LayerNorm(width)
        self.extra_proj = nn.ModuleList(nn.Linear(width, width) for _ in range(extra_heads))
        self.extra_heads = nn.ModuleList(nn.Linear(width, width) for _ in range(extra_heads))
        self.post_init()  # type: ignore[no-untyped-call]

    def run_layers(self, embeds: Tensor, span: Span, cache: DecoderCache | None, every_layer: bool) -> list[Tensor]:
        hidden = F.dropout(self.layernorm_embedding(embeds), self.config.dropout, self.training)
        layer_inputs = []
        with fast_products(hidden):
            for index, layer in enumerate(self.layers):
                if every_layer:
                    layer_inputs.append(hidden)
                hidden = layer(hidden, span, None if cache is None else cache.layers[index])
        return [*layer_inputs, self.layer_norm(hidden)]

    def forward(
        self,
        embeds: Tensor,
        layout: BatchLayout,
        cache: ParseCache | None,
        every_layer: bool = False,
        runner: Runner = run_eagerly,
    ) -> list[Tensor]:
        """The results of `run_layers` for the text. The layout's prefix is the page."""
        text_length = layout.length - layout.prefix_length
        return runner(StackCall(self, embeds, layout, cache, text_length, every_layer, may_slice=not is_sharded(self)))

    def look_ahead(self, hidden: Tensor, next_embeds: Tensor) -> Tensor:
        """The multi-token prediction head: from a state and the token that it chose, a guess at the next state."""
        guess: Tensor = self.extra_heads[0](hidden + self.extra_proj[0](next_embeds).to(hidden.device))
        return guess

    def new_cache(self) -> ParseCache:
        return ParseCache(len(self.layers))

    def step_modules(self) -> list[nn.Module]:
        return [self.layernorm_embedding, *self.layers, self.layer_norm]
