"""The NemotronH language model: a stack of Mamba-2, attention and MLP layers, with no position encoding."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.distributed import is_sharded
from nemotron_h_vl.hybrid.cache import NemotronHCache, given_hybrid_cache
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.generation import HybridGenerationMixin
from nemotron_h_vl.hybrid.mamba import CausalConv1d, MambaMixer
from nemotron_h_vl.layers.attention import attend_to_past
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.head import logits_and_loss, mean_loss
from nemotron_h_vl.layers.packing import find_samples
from nemotron_h_vl.layers.padding import Compaction, Span, live_positions
from nemotron_h_vl.ops.cross_entropy import next_token_targets
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.ops.mamba_backends import select_ops

# Without gradients, a larger input (batch x length) runs in slices. That bounds the memory for activations, and
# keeps the kernels' 32-bit offsets from wrapping.
TOKENS_PER_SLICE = 8192


class RMSNorm(nn.RMSNorm):
    """Takes a float32 residual too. Works in float32, the weight included, and rounds once."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


# Not named "...Attention": transformers would then look for its attention interface in this file's text.
class GroupedQueryMixer(nn.Module):
    is_causal = True

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_dropout = config.attention_dropout
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=config.attention_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=config.attention_bias)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        output: Tensor = self.o_proj(attend_to_past(self, hidden, span, cache))
        return output


class MLPMixer(nn.Module):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.activation = ACT2FN[config.mlp_hidden_act]
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        output: Tensor = self.down_proj(self.activation(self.up_proj(hidden)))
        return output


MIXERS = {"M": MambaMixer, "*": GroupedQueryMixer, "-": MLPMixer}


class NemotronHBlock(GradientCheckpointingLayer):
    def __init__(self, config: NemotronHConfig, kind: str) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = MIXERS[kind](config)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        update: Tensor = self.mixer(self.norm(hidden), span, cache)
        return hidden + update


class NemotronHPreTrainedModel(PreTrainedModel):
    config: NemotronHConfig
    base_model_prefix = "backbone"
    _no_split_modules = ("NemotronHBlock",)  # type: ignore[assignment]
    _supports_sdpa = _supports_flash_attn = supports_gradient_checkpointing = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MambaMixer | CausalConv1d):
            module.reset_parameters()
        else:
            super()._init_weights(module)  # type: ignore[no-untyped-call]
        if isinstance(module, MambaMixer) and self.config.rescale_prenorm_residual:
            depth = len(self.config.hybrid_override_pattern)
            init.normal_(module.out_proj.weight, std=self.config.initializer_range / depth**0.5)


class NemotronHModel(NemotronHPreTrainedModel):
    _input_embed_layer = "embeddings"

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        if config.mamba_backend == "cuda":
            select_ops("cuda", "cuda")  # refuse missing kernels before any weights are loaded
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(NemotronHBlock(config, kind) for kind in config.hybrid_override_pattern)
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: NemotronHCache | None = None,
        inputs_embeds: Tensor | None = None,
        seq_idx: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        cache: NemotronHCache | None = None,
        _positions_to_keep: int = 0,
    ) -> Any:
        """The output has a row for each input position. A masked one repeats the last live one before it."""
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        embeds = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        batch, length, _ = embeds.shape
        if not batch or not length:
            raise ValueError(f"The input is empty: {batch} rows of {length} positions.")
        cache = given_hybrid_cache(past_key_values, cache)
        if cache is None and _choose(use_cache, config.use_cache and not self.training and seq_idx is None):
            cache = NemotronHCache(config)
        if cache is not None:
            self._check_can_cache(seq_idx)
        live = live_positions(attention_mask, batch, 0 if cache is None else cache.get_seq_length(), length)
        attentions: list[Tensor] | None = None
        if _choose(output_attentions, config.output_attentions):
            self._check_can_output_attentions(attention_mask, seq_idx)
            attentions = []

        rows, every_layer = (
            Compaction(live, batch, length, seq_idx),
            _choose(output_hidden_states, config.output_hidden_states),
        )
        keep_all = every_layer or (cache is not None and cache.journal is not None)
        kept = length if keep_all else min(_positions_to_keep or length, length)
        if cache is not None:
            cache.begin_call()
        *layer_inputs, output = self._run_in_slices(embeds, rows, kept, cache, every_layer, attentions)
        if cache is not None:
            cache.end_call(output, length, rows.lengths)

        fields: dict[str, Any] = {
            "last_hidden_state": output,
            CACHE_NAME: cache,
            "hidden_states": (*layer_inputs, output) if every_layer else None,
            "attentions": None if attentions is None else tuple(attentions),
        }
        result = BaseModelOutputWithPast(**fields)
        return result if _choose(return_dict, config.return_dict) else result.to_tuple()

    def _run_in_slices(
        self,
        embeds: Tensor,
        rows: Compaction,
        kept: int,
        cache: NemotronHCache | None,
        every_layer: bool,
        attentions: list[Tensor] | None,
    ) -> list[Tensor]:
        """`_run_layers` on the live positions, a slice at a time. The results are for the last `kept` of all."""
        batch, length, _ = embeds.shape
        starts = [0] * batch if cache is None else cache.starts(batch)
        if cache is not None and cache.static_steps is not None and length == 1 and rows.live is None and any(starts):
            return cache.static_steps(self._run_layers, embeds, cache, every_layer)
        whole = torch.is_grad_enabled() or attentions is not None or rows.samples is not None or is_sharded(self)
        width = rows.width if whole else max(1, TOKENS_PER_SLICE // batch)
        if cache is None and width < rows.width:
            cache = NemotronHCache(self.config)
        results: list[Tensor] = []
        for first in range(0, rows.width, width):
            end = min(first + width, rows.width)
            live_here = [min(max(total - first, 0), width) for total in rows.lengths]
            span = Span(starts, live_here, end - first, embeds.device, rows.samples)
            span.attention_weights = attentions
            parts = self._run_layers(rows.compact(embeds, first, end), span, cache, every_layer)
            if rows.live is None and span.width == kept == length:
                return parts
            if not results:
                results = [part.new_zeros(batch, kept, part.shape[2]) for part in parts]
                if cache is not None and cache.last_output is not None:
                    results[-1][:] = cache.last_output
            for part, result in zip(parts, results, strict=True):
                rows.restore(part, first, result)
            starts = [start + count for start, count in zip(starts, live_here, strict=True)]
            del parts, part  # or they would stay through the next slice
        return results

    def _run_layers(self, embeds: Tensor, span: Span, cache: NemotronHCache | None, every_layer: bool) -> list[Tensor]:
        """The input of every layer, if asked for, and then the normalised output."""
        hidden, layer_inputs = embeds.float() if self.config.residual_in_fp32 else embeds, []
        with fast_products(embeds):
            for index, layer in enumerate(self.layers):
                if every_layer:
                    layer_inputs.append(hidden)
                hidden = layer(hidden, span, None if cache is None else cache.layers[index])
        return [*layer_inputs, self.norm_f(hidden)]

    def _check_can_cache(self, seq_idx: Tensor | None) -> None:
        if seq_idx is not None:
            raise ValueError(
                "The input marks packed samples, which cannot use a cache. Pass none, and use_cache=False."
            )
        if self.training and torch.is_grad_enabled() and self.is_gradient_checkpointing:
            raise ValueError("Gradient checkpointing cannot use a cache. Pass none, and use_cache=False.")

    def _check_can_output_attentions(self, attention_mask: Tensor | None, seq_idx: Tensor | None) -> None:
        if self.config._attn_implementation != "eager":
            raise ValueError("output_attentions needs attn_implementation='eager'; the others never form the weights.")
        if seq_idx is not None or (attention_mask is not None and not attention_mask.all()):
            raise ValueError("output_attentions needs an input without padding or packing. Run one row at a time.")


class NemotronHForCausalLM(NemotronHPreTrainedModel, HybridGenerationMixin):  # type: ignore[misc]
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        self.backbone = NemotronHModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: NemotronHCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        cache: NemotronHCache | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool | None = None,
        **packing: Any,
    ) -> Any:
        """Logits are float32. `logits_to_keep` is a count from the end, 0 for all, or a tensor of positions."""
        seq_idx = find_samples(input_ids, inputs_embeds, attention_mask, position_ids, **packing)
        stack = self.backbone(
            input_ids,
            attention_mask,
            given_hybrid_cache(past_key_values, cache),
            inputs_embeds,
            seq_idx,
            use_cache=use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=True,
            _positions_to_keep=max(logits_to_keep, 0) if isinstance(logits_to_keep, int) and labels is None else 0,
        )
        targets = None if labels is None else next_token_targets(labels, attention_mask, seq_idx)
        logits, loss = logits_and_loss(self.lm_head, stack.last_hidden_state, targets, logits_to_keep, skip_logits)
        if targets is not None and loss is not None:
            loss = mean_loss(loss, targets, num_items_in_batch)
        passed_on = {name: value for name, value in stack.items() if name != "last_hidden_state"}
        result = CausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)
        return result if _choose(return_dict, self.config.return_dict) else result.to_tuple()


def _choose(option: bool | None, default: bool | None) -> bool:
    return bool(default if option is None else option)
