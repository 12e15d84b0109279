"""The hybrid language model behind a vision encoder and its projector. Each model adds what encodes its media."""

from typing import Any

from einops import rearrange
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from nemotron_h_vl.hf.modules import BaseModelView, make_activation, option_or
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.modeling_nemotron_h import RMSNorm
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.multimodal.configuration_multimodal import MultimodalConfig
from nemotron_h_vl.multimodal.embedding import Encoding, Media, embed_inputs
from nemotron_h_vl.multimodal.generation import MultimodalGenerationMixin
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.quantization.loading import QuantizablePreTrainedModel
from nemotron_h_vl.radio.modeling_radio import RADIOModel

SWITCHES = ("use_cache", "output_attentions", "output_hidden_states", "return_dict")


def make_projector(config: MultimodalConfig) -> nn.Sequential:
    """From a square of patches to one embedding of the language model."""
    merged_width = config.vision_config.sizes.hidden_size * config.merge_size**2
    return nn.Sequential(
        RMSNorm(merged_width, eps=1e-5),
        nn.Linear(merged_width, config.projector_hidden_size, bias=False),
        make_activation("relu2"),
        nn.Linear(config.projector_hidden_size, config.llm_config.hidden_size, bias=False),
    )


class MultimodalModel(MultimodalGenerationMixin, QuantizablePreTrainedModel):
    """A subclass makes the modules, and has a `forward` that names every argument: transformers reads its signature."""

    config: MultimodalConfig
    vision_model: RADIOModel
    mlp1: nn.Sequential
    _keys_to_ignore_on_load_unexpected = (r"\.summary_idxs$",)  # type: ignore[assignment]
    _supports_sdpa = True
    _supports_flash_attn = True
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch

    def __init__(self, config: MultimodalConfig) -> None:
        super().__init__(config)
        check_pruning_rate(config.video_pruning_rate)
        self.loss_type = "ForCausalLM"  # tells Trainer that labels are shifted, when it counts them
        self.img_context_token_id = config.img_context_token_id

    def start_encoding(self, media: Any) -> Encoding:
        """`media` is of the `media_class`."""
        raise NotImplementedError

    def encoder_modules(self) -> list[nn.Module]:
        return [child for name, child in self.named_children() if name != "language_model"]

    def _run(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        media: Media,
        cache: NemotronHCache | None,
        packing: dict[str, Any],
        **options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """The body of `forward`. `options` go to the language model."""
        inputs = inputs_embeds if input_ids is None else input_ids
        layout = BatchLayout.of(inputs, attention_mask, cache, **packing)
        embeds, layout = self._embed(input_ids, inputs_embeds, media, layout)
        for name in ("output_attentions", "output_hidden_states", "return_dict"):
            options[name] = option_or(options[name], getattr(self.config, name))
        output: CausalLMOutputWithPast | tuple[Any, ...] = self.language_model(
            inputs_embeds=embeds, cache=cache, _layout=layout, **options
        )
        return output

    def _embed(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, media: Media, layout: BatchLayout
    ) -> tuple[Tensor, BatchLayout]:
        """A pruned position becomes a masked one. Training prunes only if the call asks for it."""
        if self.training:
            media = media.without_default_pruning()
        embeds, kept = embed_inputs(self, input_ids, inputs_embeds, media, layout)
        return embeds, layout.keeping(kept)

    def _shuffle(self, patches: Tensor) -> Tensor:
        """(batch, rows, columns, width) -> tokens. Each square (y, x) of patches is one, at row r and column q."""
        merge = self.config.merge_size
        order = "(r q)" if self.config.ps_version == "v2" else "(q r)"
        return rearrange(patches, f"b (r y) (q x) d -> b {order} (y x d)", y=merge, x=merge)

    def _project(self, merged: Tensor) -> Tensor:
        with fast_products(merged):
            embeddings: Tensor = self.mlp1(merged)
        return embeddings

    def adjust_generation_fn(self, *args: Any, **kwargs: Any) -> None:
        """Called by `from_pretrained`, to read generation_config.json."""
        super().adjust_generation_fn(*args, **kwargs)  # type: ignore[misc]
        self._stop_at_end_of_turn()

    def _stop_at_end_of_turn(self) -> None:
        """The published vocabulary's token for it ends an answer even if no file says so."""
        settings = self.generation_config
        if settings.eos_token_id is None:
            settings.eos_token_id = self.config.eos_token_id
        stops = settings.eos_token_id
        if not isinstance(stops, list | tuple):
            stops = [] if stops is None else [stops]
        published = type(self.config)  # its defaults are the published values
        if self.img_context_token_id == published.img_context_token_id and published.eos_token_id not in stops:
            settings.eos_token_id = [*stops, published.eos_token_id]

    @property
    def base_model(self) -> nn.Module:
        return HeadlessView(self)

    @property
    def video_pruning_rate(self) -> float:
        """The share of a video's tokens that is dropped, unless a call says otherwise. It is the config's."""
        return self.config.video_pruning_rate

    @video_pruning_rate.setter
    def video_pruning_rate(self, rate: float) -> None:
        self.config.video_pruning_rate = check_pruning_rate(rate)

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.backbone.embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:  # type: ignore[override]
        self.language_model.backbone.embeddings = embeddings

    def get_output_embeddings(self) -> nn.Module:
        head: nn.Module = self.language_model.lm_head
        return head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.language_model.lm_head = head


class HeadlessView(BaseModelView):
    """The model up to its final norm, for libraries that apply the head themselves.

    It shares the model's modules and is not one of them: registering it would change the tensors' names.
    """

    def __init__(self, model: MultimodalModel) -> None:
        super().__init__()
        self.config = model.config
        self.training = model.training
        for name, child in model.named_children():
            if child is not model.language_model:
                self.add_module(name, child)
        self.backbone = model.language_model.backbone
        self._embed = model._embed
        self._media_class = model.media_class

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        options["pixel_values"] = pixel_values
        media = self._media_class.take_from(options)
        cache = given_cache(NemotronHCache, options.pop("past_key_values", None), options.pop("cache", None))
        switches = {name: options.pop(name) for name in SWITCHES if name in options}
        inputs = inputs_embeds if input_ids is None else input_ids
        layout = BatchLayout.of(inputs, attention_mask, cache, **options)
        embeds, layout = self._embed(input_ids, inputs_embeds, media, layout)
        output: BaseModelOutputWithPast | tuple[Any, ...] = self.backbone(
            inputs_embeds=embeds, cache=cache, _layout=layout, **switches
        )
        return output
