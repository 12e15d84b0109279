"""Nemotron 3 Nano Omni and 3.5 Super VL: patches and sound -> their encoders -> the language model's input."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.hf.modules import make_activation
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM, RMSNorm
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.stack import Runner, run_eagerly
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel, make_projector
from nemotron_h_vl.omni.configuration_nemotron_omni import (
    NemotronH_Nano_Omni_Reasoning_V3_Config,
    NemotronH_Omni_Reasoning_V3_Config,
)
from nemotron_h_vl.omni.embedding import NO_SOUND_ENCODER, OmniEncoding, OmniMedia
from nemotron_h_vl.omni.grids import Grid
from nemotron_h_vl.omni.vision import OmniVisionModel
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.sound.configuration_sound import SoundConfig
from nemotron_h_vl.sound.modeling_sound import SoundEncoder

ENCODERS = ("vision_model", "vision_projector", "mlp1", "sound_encoder", "sound_projection")


class NemotronH_Nano_Omni_Reasoning_V3(MultimodalModel):
    config: NemotronH_Nano_Omni_Reasoning_V3_Config
    media_class = OmniMedia
    input_modalities = ("image", "video", "audio", "text")  # type: ignore[assignment]
    _not_quantized = (*ENCODERS, "language_model.lm_head", "language_model.mtp")
    # These bound the encoders' memory. An item is an image, a pair of frames or a clip of sound.
    items_per_call = 8
    patches_per_call = 32_768

    def __init__(self, config: NemotronH_Nano_Omni_Reasoning_V3_Config) -> None:
        super().__init__(config)
        self.vision_model = OmniVisionModel(config.vision_config)
        self.vision_projector = nn.Sequential()
        if config.has_vision_final_layernorm:
            norm = nn.LayerNorm(config.vision_config.sizes.hidden_size, eps=1e-6)
            self.vision_projector.add_module("vision_final_layernorm", norm)
        self.mlp1 = make_projector(config)
        # These exist without sound too, so that a checkpoint's tensors for them are refused and not dropped.
        self.sound_encoder: nn.Module = nn.Identity()
        self.sound_projection: nn.Module = nn.Identity()
        if config.sound_config is not None:
            self.sound_encoder = SoundEncoder(config.sound_config)
            self.sound_projection = _make_sound_projection(config.sound_config, config.llm_config.hidden_size)
        self.language_model = NemotronHForCausalLM(config.llm_config)
        self._stop_at_end_of_turn()
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        input_features: Tensor | None = None,
        audio_num_frames: Tensor | None = None,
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
        num_items_in_batch: Tensor | int | None = None,
        skip_logits: bool | None = None,
        _runner: Runner = run_eagerly,
        **packing: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Run the processor's output, or new positions after a cache. All but the media is as for Nano 2 VL."""
        media = OmniMedia(
            pixel_values=pixel_values,
            image_grid_thw=image_grid_thw,
            input_features=input_features,
            audio_num_frames=audio_num_frames,
            video_pruning_rate=video_pruning_rate,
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

    def extract_feature(self, pixel_values: Tensor, image_grid_thw: Tensor) -> Tensor:
        """The embeddings that fill the `<image>` placeholders, as (tokens, hidden size). Nothing is pruned here."""
        media = OmniMedia(pixel_values=pixel_values, image_grid_thw=image_grid_thw)
        return self.see(media.visual_items(self.config.patch_size))

    def extract_audio_feature(self, input_features: Tensor, audio_num_frames: Tensor) -> Tensor:
        """The embeddings that fill the `<so_embedding>` placeholders, as (tokens, hidden size)."""
        if self.config.sound_config is None:
            raise ValueError(NO_SOUND_ENCODER)
        return self.hear(OmniMedia(input_features=input_features, audio_num_frames=audio_num_frames).clips())

    def see(self, items: Sequence[Tensor]) -> Tensor:
        """Images and pairs, each (frames, rows, columns, values of a patch) -> (tokens of all, hidden size)."""
        largest = max(Grid(*item.shape[1:3]).patches for item in items)
        embeddings = []
        for group in self._groups(items, max(1, self.patches_per_call // largest)):
            merged = torch.cat([self._shuffle(patches).flatten(0, 1) for patches in self.vision_model(group)])
            by_patch = merged.unflatten(1, (self.config.merge_size**2, -1))
            embeddings.append(self._project(self.vision_projector(by_patch).flatten(1)))
        return torch.cat(embeddings)

    def hear(self, clips: Sequence[Tensor]) -> Tensor:
        """Clips, each (frames, mel bins) -> (tokens of all, hidden size)."""
        embeddings = []
        for group in self._groups(clips, self.items_per_call):
            tokens = self.sound_encoder(group)
            with fast_products(tokens):
                embeddings.append(self.sound_projection(tokens))
        return torch.cat(embeddings)

    def _groups(self, items: Sequence[Tensor], size: int) -> list[Sequence[Tensor]]:
        """The items for each call of an encoder."""
        if is_distributed(*self.encoder_modules()):  # every process has to make exactly one call
            return [items]
        return [items[start : start + size] for start in range(0, len(items), size)]

    def start_encoding(self, media: OmniMedia) -> OmniEncoding:
        return OmniEncoding(self, media)

    def media_token_ids(self) -> Collection[int]:
        return self.config.img_context_token_id, self.config.sound_context_token_id


class NemotronH_Omni_Reasoning_V3(NemotronH_Nano_Omni_Reasoning_V3):
    """Super VL. Its config makes all the difference: latent experts, a draft head, one more norm, and no sound."""

    config: NemotronH_Omni_Reasoning_V3_Config


def _make_sound_projection(config: SoundConfig, width: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        norm=RMSNorm(config.hidden_size, eps=1e-5),
        linear1=nn.Linear(config.hidden_size, config.projection_hidden_size, bias=config.projection_bias),
        activation=make_activation("relu2"),
        linear2=nn.Linear(config.projection_hidden_size, width, bias=config.projection_bias),
    )
    return nn.Sequential(layers)
