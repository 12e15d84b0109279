"""Nemotron Nano 2 VL: tiles -> vision encoder -> pixel shuffle -> projector -> the language model's input."""

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.hf.modules import option_or
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.stack import Runner, run_eagerly
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel, make_projector
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.embedding import TileEncoding, TileMedia
from nemotron_h_vl.nano.tiling import tokens_per_tile
from nemotron_h_vl.radio.modeling_radio import RADIOModel


class NemotronH_Nano_VL_V2(MultimodalModel):
    config: NemotronH_Nano_VL_V2_Config
    media_class = TileMedia
    input_modalities = ("image", "video", "text")  # type: ignore[assignment]
    _not_quantized = ("vision_model", "mlp1", "language_model.lm_head")  # as in NVIDIA's own exports
    tiles_per_call = 32  # bounds the vision encoder's memory

    def __init__(self, config: NemotronH_Nano_VL_V2_Config) -> None:
        super().__init__(config)
        self.video_context_token_id = config.video_context_token_id
        self.num_image_token = tokens_per_tile(config.force_image_size, config.patch_size, config.downsample_ratio)

        self.vision_model = RADIOModel(config.vision_config)
        self.vision_model.make_preprocessor_external()
        self.mlp1 = make_projector(config)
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
        media = TileMedia(
            pixel_values=pixel_values,
            num_patches=num_patches,
            pixel_values_videos=pixel_values_videos,
            video_num_frames=video_num_frames,
            video_pruning_rate=video_pruning_rate,
            image_flags=image_flags,
            num_tiles=num_tiles,
        )
        return self._run(
            input_ids,
            attention_mask,
            inputs_embeds,
            media,
            given_cache(NemotronHCache, past_key_values, cache),
            {"position_ids": position_ids, **packing},
            labels=labels,
            num_items_in_batch=num_items_in_batch,
            skip_logits=skip_logits,
            use_cache=use_cache,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=return_dict,
            logits_to_keep=logits_to_keep,
            _runner=_runner,
        )

    def start_encoding(self, media: TileMedia) -> TileEncoding:
        return TileEncoding(self, media)

    def media_token_ids(self) -> Collection[int]:
        return self.img_context_token_id, self.video_context_token_id

    def extract_feature(self, pixel_values: Tensor) -> Tensor:
        """Normalised tiles (tiles, 3, size, size) -> their embeddings (tiles, tokens per tile, hidden size)."""
        self._check_tiles(pixel_values)
        return torch.cat([self._to_tokens(self.vision_model(tiles).features) for tiles in self._groups(pixel_values)])

    def get_image_features(
        self, pixel_values: Tensor, return_dict: bool | None = None
    ) -> BaseModelOutputWithPooling | tuple[Any, ...]:
        """As in transformers: `pooler_output` is `extract_feature`'s, and `last_hidden_state` the vision encoder's."""
        self._check_tiles(pixel_values)
        patches = [self.vision_model(tiles).features for tiles in self._groups(pixel_values)]
        embeddings = [self._to_tokens(group) for group in patches]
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
        if is_distributed(*self.encoder_modules()):  # every process has to make exactly one call
            return [pixel_values]
        return list(pixel_values.split(self.tiles_per_call))

    def _to_tokens(self, patches: Tensor) -> Tensor:
        side = self.config.force_image_size // self.config.patch_size
        return self._project(self._shuffle(patches.unflatten(1, (side, side))))
