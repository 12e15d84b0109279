"""The NemotronH language model: a stack of Mamba-2, attention, MLP and expert layers, with no position encoding."""

from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from nemotron_h_vl.decoding.graph_slot import CapturableDecoder
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.distributed import is_sharded
from nemotron_h_vl.hf.modules import attention_implementation, option_or
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.experts import ExpertMixer, Router
from nemotron_h_vl.hybrid.generation import HybridGenerationMixin
from nemotron_h_vl.hybrid.mamba import CausalConv1d, MambaMixer
from nemotron_h_vl.hybrid.mlp import MLP
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import DecoderCache, LayerCache, given_cache, until_result_is_given
from nemotron_h_vl.layers.causal_attention import CausalAttention
from nemotron_h_vl.layers.head import logits_and_loss, mean_loss, next_token_targets
from nemotron_h_vl.layers.packing import PackingArguments
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.layers.stack import Runner, StackCall, run_eagerly
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.ops.mamba_backends import select_ops
from nemotron_h_vl.ops.mamba_native import rms_norm
from nemotron_h_vl.quantization.loading import QuantizablePreTrainedModel


class RMSNorm(nn.RMSNorm):
    """Takes a float32 residual too. Works in float32, the weight included, and rounds once."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.to(self.weight.dtype), self.weight, self.eps)


class AttentionMixer(CausalAttention):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config, bias=config.attention_bias)
        self.o_proj = nn.Linear(self.q_proj.out_features, config.hidden_size, bias=config.attention_bias)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        output: Tensor = self.o_proj(self.attend_to_past(hidden, span, cache))
        return output


class MLPMixer(MLP):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config, config.hidden_size, config.intermediate_size)


MIXERS = {"M": MambaMixer, "*": AttentionMixer, "-": MLPMixer, "E": ExpertMixer}


class NemotronHBlock(GradientCheckpointingLayer):
    def __init__(self, config: NemotronHConfig, kind: str) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = MIXERS[kind](config)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        update: Tensor = self.mixer(self.norm(hidden), span, cache)
        return hidden + update

    def find_graph_obstacle(self) -> str | None:
        if isinstance(self.mixer, ExpertMixer):
            return self.mixer.find_kernel_obstacle(self.norm.weight.dtype)
        return None


class DraftHead(nn.Module):
    """The weights for multi-token prediction. They are never run or trained here, but saved for engines that draft."""

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.layers = nn.ModuleList(NemotronHBlock(config, kind) for kind in config.mtp_hybrid_override_pattern)
        self.layers[0].enorm = RMSNorm(size, config.layer_norm_epsilon)
        self.layers[0].hnorm = RMSNorm(size, config.layer_norm_epsilon)
        self.layers[0].eh_proj = nn.Linear(2 * size, size, bias=False)
        self.layers[-1].final_layernorm = RMSNorm(size, config.layer_norm_epsilon)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Loading makes weights trainable, and so does adding adapters. DDP would wait for their gradients."""
        self.requires_grad_(False)
        return super().train(mode)


class NemotronHPreTrainedModel(PreTrainedModel):
    config: NemotronHConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _no_split_modules = ("NemotronHBlock",)  # type: ignore[assignment]
    _supports_sdpa = True
    _supports_flash_attn = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, MambaMixer | CausalConv1d | Router):
            module.reset_parameters()
        else:
            super()._init_weights(module)  # type: ignore[no-untyped-call]
        if isinstance(module, MambaMixer) and self.config.rescale_prenorm_residual:
            depth = len(self.config.hybrid_override_pattern)
            init.normal_(module.out_proj.weight, std=self.config.initializer_range / depth**0.5)


class NemotronHModel(CapturableDecoder, NemotronHPreTrainedModel):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        if config.mamba_backend == "cuda":
            select_ops("cuda", "cuda")  # refuse missing kernels before any weights are loaded
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(NemotronHBlock(config, kind) for kind in config.hybrid_override_pattern)
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.post_init()  # type: ignore[no-untyped-call]

    def run_layers(self, embeds: Tensor, span: Span, cache: DecoderCache | None, every_layer: bool) -> list[Tensor]:
        hidden = embeds.float() if self.config.residual_in_fp32 else embeds
        layer_inputs = []
        with fast_products(embeds):
            for index, layer in enumerate(self.layers):
                if every_layer:
                    layer_inputs.append(hidden)
                hidden = layer(hidden, span, None if cache is None else cache.layers[index])
        return [*layer_inputs, self.norm_f(hidden)]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: NemotronHCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        cache: NemotronHCache | None = None,
        _layout: BatchLayout | None = None,
        _runner: Runner = run_eagerly,
        _positions_to_keep: int = 0,
        **packing: Unpack[PackingArguments],
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        """The output has a row for each input position. A masked one repeats the last unmasked one before it.

        A model around this one passes `_layout` in place of `attention_mask` and `packing`.
        """
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        embeds = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        cache = given_cache(NemotronHCache, past_key_values, cache)
        layout = _layout or BatchLayout.of(embeds, attention_mask, cache, **packing)
        cache = self._choose_cache(cache, use_cache, layout)

        attentions: list[Tensor] | None = None
        if option_or(output_attentions, config.output_attentions):
            self._check_can_output_attentions(layout)
            attentions = []
        every_layer = option_or(output_hidden_states, config.output_hidden_states)
        keep = layout.length
        if _positions_to_keep and not every_layer:
            keep = min(_positions_to_keep, layout.length)

        # Sharded processes have to call each layer equally often, whatever the lengths of their inputs.
        may_slice = not is_sharded(self)
        states = _runner(StackCall(self, embeds, layout, cache, keep, every_layer, may_slice, attentions))

        fields: dict[str, Any] = {
            "last_hidden_state": states[-1],
            CACHE_NAME: cache,
            "hidden_states": tuple(states) if every_layer else None,
            "attentions": None if attentions is None else tuple(attentions),
        }
        output = BaseModelOutputWithPast(**fields)
        return output if option_or(return_dict, config.return_dict) else output.to_tuple()

    def new_cache(self) -> NemotronHCache:
        return NemotronHCache(self.config)

    def step_modules(self) -> list[nn.Module]:
        return [*self.layers, self.norm_f]

    @property
    def amplifies_rounding(self) -> bool:
        return "E" in self.config.hybrid_override_pattern

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:  # type: ignore[override]
        self.embeddings = embeddings

    def _choose_cache(
        self, given: NemotronHCache | None, use_cache: bool | None, layout: BatchLayout
    ) -> NemotronHCache | None:
        is_packed = layout.samples is not None
        by_default = self.config.use_cache and not self.training and not is_packed
        if given is None and not option_or(use_cache, by_default):
            return None
        if is_packed:
            raise ValueError(
                "The input marks packed samples, which cannot use a cache. Pass none, and use_cache=False."
            )
        if self.training and torch.is_grad_enabled() and self.is_gradient_checkpointing:
            raise ValueError("Gradient checkpointing cannot use a cache. Pass none, and use_cache=False.")
        return self.new_cache() if given is None else given

    def _check_can_output_attentions(self, layout: BatchLayout) -> None:
        if attention_implementation(self.config) != "eager":
            raise ValueError("output_attentions needs attn_implementation='eager'; the others never form the weights.")
        if layout.samples is not None or layout.has_padding:
            raise ValueError("output_attentions needs an input without padding or packing. Run one row at a time.")


class NemotronHForCausalLM(HybridGenerationMixin, NemotronHPreTrainedModel, QuantizablePreTrainedModel):
    """The language model of the multimodal models, and the whole of a text-only checkpoint."""

    config: NemotronHConfig
    _not_quantized = ("lm_head", "mtp")
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        self.backbone = NemotronHModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.mtp = DraftHead(config) if config.num_nextn_predict_layers else None
        self.post_init()  # type: ignore[no-untyped-call]

    @property
    def capturable_decoder(self) -> NemotronHModel:
        return self.backbone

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
        _layout: BatchLayout | None = None,
        _runner: Runner = run_eagerly,
        **packing: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Logits are float32. `logits_to_keep` is a count from the end, 0 for all, or a tensor of positions."""
        cache = given_cache(NemotronHCache, past_key_values, cache)
        inputs = inputs_embeds if input_ids is None else input_ids
        layout = _layout or BatchLayout.of(inputs, attention_mask, cache, position_ids=position_ids, **packing)
        targets = None if labels is None else next_token_targets(labels, layout)
        positions_to_keep = 0
        if isinstance(logits_to_keep, int) and labels is None:
            positions_to_keep = max(logits_to_keep, 0)

        with until_result_is_given(cache):
            stack_output = self.backbone(
                input_ids,
                inputs_embeds=inputs_embeds,
                cache=cache,
                use_cache=use_cache,
                output_attentions=output_attentions,
                output_hidden_states=output_hidden_states,
                return_dict=True,
                _layout=layout,
                _runner=_runner,
                _positions_to_keep=positions_to_keep,
            )
            hidden = stack_output.last_hidden_state
            logits, loss = logits_and_loss(self.lm_head, hidden, targets, logits_to_keep, skip_logits)
        if targets is not None and loss is not None:
            loss = mean_loss(loss, targets, num_items_in_batch)

        passed_on = {name: value for name, value in stack_output.items() if name != "last_hidden_state"}
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)
        return output if option_or(return_dict, self.config.return_dict) else output.to_tuple()


NemotronHForCausalLM.register_for_auto_class("AutoModelForCausalLM")  # type: ignore[no-untyped-call]
