"""Nemotron Nano 2 VL: tiles -> vision encoder -> pixel shuffle -> projector -> the language model's input."""

from typing import Any, cast

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, BaseModelOutputWithPooling, CausalLMOutputWithPast

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.hf.modules import BaseModelView, make_activation, option_or
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM, RMSNorm
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.layers.stack import Runner, run_eagerly
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.embedding import Media, embed_inputs
from nemotron_h_vl.nano.generation import NanoGenerationMixin
from nemotron_h_vl.nano.tiling import tokens_per_tile
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.quantization.loading import QuantizablePreTrainedModel
from nemotron_h_vl.radio.modeling_radio import RADIOModel

SWITCHES = ("use_cache", "output_attentions", "output_hidden_states", "return_dict")


class NemotronH_Nano_VL_V2(NanoGenerationMixin, QuantizablePreTrainedModel):
    config: NemotronH_Nano_VL_V2_Config
    input_modalities = ("image", "video", "text")  # type: ignore[assignment]
    _keys_to_ignore_on_load_unexpected = (r"\.summary_idxs$",)  # type: ignore[assignment]
    _supports_sdpa = True
    _supports_flash_attn = True
    supports_gradient_checkpointing = True
    _not_quantized = ("vision_model", "mlp1", "language_model.lm_head")  # as in NVIDIA's own exports
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch
    tiles_per_call = 32  # bounds the vision encoder's memory

    def __init__(self, config: NemotronH_Nano_VL_V2_Config) -> None:
        super().__init__(config)
        check_pruning_rate(config.video_pruning_rate)
        self.loss_type = "ForCausalLM"  # tells Trainer that labels are shifted, when it counts them
        self.img_context_token_id = config.img_context_token_id
        self.video_context_token_id = config.video_context_token_id
        self.num_image_token = tokens_per_tile(config.force_image_size, config.patch_size, config.downsample_ratio)
        self.merge_size = round(1 / config.downsample_ratio)
        merged_width = config.vision_config.sizes.hidden_size * self.merge_size**2

        self.vision_model = RADIOModel(config.vision_config)
        self.vision_model.make_preprocessor_external()
        self.mlp1 = nn.Sequential(
            RMSNorm(merged_width, eps=1e-5),
            nn.Linear(merged_width, config.projector_hidden_size, bias=False),
            make_activation("relu2"),
            nn.Linear(config.projector_hidden_size, config.llm_config.hidden_size, bias=False),
        )
        self.language_model = NemotronHForCausalLM(config.llm_config)
        self._stop_at_end_of_turn()
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        num_patches: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_num_frames: Tensor | None = None,
        video_pruning_rate: float | None = None,
        position_ids: Tensor | None = None,
        past_key_values: NemotronHCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: NemotronHCache | None = None,
        image_flags: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool | None = None,
        num_tiles: Tensor | None = None,
        _runner: Runner = run_eagerly,
        **packing: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Run the processor's output, or new positions after a cache.

        `attention_mask` covers the cached and the new positions, and may have zeros anywhere. A masked or pruned
        position repeats the output of the last unmasked one before it, so `logits[:, -1]` continues each row.

        `packing` is `seq_idx`, `cu_seq_lens_*` and `max_length_*`. In training, `labels` skip the logits by default.
        """
        config = self.config
        media = Media(
            pixel_values, num_patches, pixel_values_videos, video_num_frames, video_pruning_rate, image_flags, num_tiles
        )
        cache = given_cache(NemotronHCache, past_key_values, cache)
        inputs = inputs_embeds if input_ids is None else input_ids
        layout = BatchLayout.of(inputs, attention_mask, cache, position_ids=position_ids, **packing)
        embeds, layout = self._embed(input_ids, inputs_embeds, media, layout)
        output: CausalLMOutputWithPast | tuple[Any, ...] = self.language_model(
            inputs_embeds=embeds,
            cache=cache,
            labels=labels,
            num_items_in_batch=num_items_in_batch,
            skip_logits=skip_logits,
            use_cache=use_cache,
            output_attentions=option_or(output_attentions, config.output_attentions),
            output_hidden_states=option_or(output_hidden_states, config.output_hidden_states),
            return_dict=option_or(return_dict, config.return_dict),
            logits_to_keep=logits_to_keep,
            _layout=layout,
            _runner=_runner,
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

    def extract_feature(self, pixel_values: Tensor) -> Tensor:
        """Normalised tiles (tiles, 3, size, size) -> their embeddings (tiles, tokens per tile, hidden size)."""
        self._check_tiles(pixel_values)
        return torch.cat([self._project(self.vision_model(tiles).features) for tiles in self._groups(pixel_values)])

    def get_image_features(
        self, pixel_values: Tensor, return_dict: bool | None = None
    ) -> BaseModelOutputWithPooling | tuple[Any, ...]:
        """As in transformers: `pooler_output` is `extract_feature`'s, and `last_hidden_state` the vision encoder's."""
        self._check_tiles(pixel_values)
        patches = [self.vision_model(tiles).features for tiles in self._groups(pixel_values)]
        embeddings = [self._project(group) for group in patches]
        output = BaseModelOutputWithPooling(cast(Any, torch.cat(patches)), cast(Any, torch.cat(embeddings)))
        return output if option_or(return_dict, self.config.return_dict) else output.to_tuple()

    def get_video_features(
        self, pixel_values_videos: Tensor, return_dict: bool | None = None
    ) -> BaseModelOutputWithPooling | tuple[Any, ...]:
        """A frame is one tile. Nothing is pruned here."""
        return self.get_image_features(pixel_values_videos, return_dict)

    def _check_tiles(self, pixel_values: Tensor) -> None:
        size = self.config.force_image_size
        if pixel_values.shape[1:] != (3, size, size) or not pixel_values.is_floating_point():
            raise ValueError(
                f"pixel_values must be floats of shape (tiles, 3, {size}, {size}), as the processor returns them, "
                f"not {pixel_values.dtype} of shape {tuple(pixel_values.shape)}."
            )

    def _groups(self, pixel_values: Tensor) -> list[Tensor]:
        """The tiles for each call of the vision encoder."""
        if is_distributed(*self.vision_modules()):  # every process has to make exactly one call
            return [pixel_values]
        return list(pixel_values.split(self.tiles_per_call))

    def _project(self, patches: Tensor) -> Tensor:
        # Pixel shuffle: each square (y, x) of neighbouring patches becomes one token, at row r and column q.
        merge = self.merge_size
        rows = self.config.force_image_size // self.config.patch_size // merge
        order = "(r q)" if self.config.ps_version == "v2" else "(q r)"
        merged = rearrange(patches, f"t (r y q x) d -> t {order} (y x d)", r=rows, y=merge, x=merge)
        with fast_products(merged):
            embeddings: Tensor = self.mlp1(merged)
        return embeddings

    def vision_modules(self) -> list[nn.Module]:
        return [self.vision_model, self.mlp1]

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

    def __init__(self, model: NemotronH_Nano_VL_V2) -> None:
        super().__init__()
        self.config = model.config
        self.training = model.training
        self.vision_model = model.vision_model
        self.mlp1 = model.mlp1
        self.backbone = model.language_model.backbone
        self._embed = model._embed

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        options["pixel_values"] = pixel_values
        media = Media.take_from(options)
        cache = given_cache(NemotronHCache, options.pop("past_key_values", None), options.pop("cache", None))
        switches = {name: options.pop(name) for name in SWITCHES if name in options}
        inputs = inputs_embeds if input_ids is None else input_ids
        layout = BatchLayout.of(inputs, attention_mask, cache, **options)
        embeds, layout = self._embed(input_ids, inputs_embeds, media, layout)
        output: BaseModelOutputWithPast | tuple[Any, ...] = self.backbone(
            inputs_embeds=embeds, cache=cache, _layout=layout, **switches
        )
        return output
