"""Nemotron Nano 2 VL: tiles -> tower -> pixel shuffle -> projector -> the language model's input."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from transformers.activations import ACT2FN

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.distributed import in_lockstep
from nemotron_h_vl.hybrid.cache import NemotronHCache, given_hybrid_cache
from nemotron_h_vl.hybrid.generation import HybridGenerationMixin
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM, RMSNorm
from nemotron_h_vl.layers.packing import PACKING_ARGUMENTS, find_samples
from nemotron_h_vl.layers.padding import live_positions, narrow_mask
from nemotron_h_vl.layers.placeholders import TILES_PER_CALL, Media, Slots, check_counts
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.tiling import tokens_per_tile
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.quantization.loading import QuantizablePreTrainedModel
from nemotron_h_vl.radio.modeling_radio import RADIOModel

PUBLISHED_IMAGE_TOKEN_ID, PUBLISHED_END_OF_TURN_ID = 131072, 12


class NemotronH_Nano_VL_V2(QuantizablePreTrainedModel, HybridGenerationMixin):
    config: NemotronH_Nano_VL_V2_Config
    input_modalities = ("image", "video", "text")  # type: ignore[assignment]
    _keys_to_ignore_on_load_unexpected = (r"\.summary_idxs$",)  # type: ignore[assignment]
    _supports_sdpa = _supports_flash_attn = supports_gradient_checkpointing = True
    _not_quantized = ("vision_model", "mlp1", "language_model.lm_head")  # as in NVIDIA's own exports
    accepts_loss_kwargs = True  # makes Trainer pass num_items_in_batch

    def __init__(self, config: NemotronH_Nano_VL_V2_Config) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # tells Trainer that labels are shifted, when it counts them
        self.img_context_token_id = config.img_context_token_id
        self.video_context_token_id = config.video_context_token_id
        check_pruning_rate(config.video_pruning_rate)
        self.num_image_token = tokens_per_tile(config.force_image_size, config.patch_size, config.downsample_ratio)
        self.merge_size = round(1 / config.downsample_ratio)
        merged_width = config.vision_config.sizes.hidden_size * self.merge_size**2

        self.vision_model = RADIOModel(config.vision_config)
        self.vision_model.make_preprocessor_external()
        self.mlp1 = nn.Sequential(
            RMSNorm(merged_width, eps=1e-5),
            nn.Linear(merged_width, config.projector_hidden_size, bias=False),
            ACT2FN["relu2"],
            nn.Linear(config.projector_hidden_size, config.llm_config.hidden_size, bias=False),
        )
        self.language_model = NemotronHForCausalLM(config.llm_config)
        self._stop_at_end_of_turn()
        self.post_init()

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

    def get_output_embeddings(self) -> nn.Module:
        head: nn.Module = self.language_model.lm_head
        return head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.language_model.lm_head = head

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.backbone.embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:  # type: ignore[override]
        self.language_model.backbone.embeddings = embeddings

    def extract_feature(self, pixel_values: Tensor) -> Tensor:
        """Normalised tiles (tiles, 3, size, size) -> their embeddings (tiles, tokens per tile, hidden size)."""
        size = self.config.force_image_size
        if pixel_values.shape[1:] != (3, size, size) or not pixel_values.is_floating_point():
            raise ValueError(
                f"pixel_values must be floats of shape (tiles, 3, {size}, {size}), as the processor returns them, "
                f"not {pixel_values.dtype} of shape {tuple(pixel_values.shape)}."
            )
        group = len(pixel_values) if in_lockstep(self.vision_model, self.mlp1) else TILES_PER_CALL
        return torch.cat([self._embed_tiles(tiles) for tiles in pixel_values.split(group)])

    def _embed_tiles(self, tiles: Tensor) -> Tensor:
        """Pixel shuffle: each square of neighbouring patches becomes one token."""
        order = "(r q)" if self.config.ps_version == "v2" else "(q r)"
        merge, side = self.merge_size, self.config.force_image_size // self.config.patch_size
        features = self.vision_model(tiles).features
        merged = rearrange(features, f"t (r y q x) d -> t {order} (y x d)", r=side // merge, y=merge, x=merge)
        with fast_products(merged):
            embeddings: Tensor = self.mlp1(merged)
        return embeddings

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        media: Media,
        cache: NemotronHCache | None,
        covered: int = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """The embeddings of text, tiles and frames, and which positions pruning keeps (None for all).

        The first `covered` columns of the input are in the cache, and are left out of both.
        """
        check_counts("num_patches", media.num_patches, "pixel_values", media.pixel_values)
        frames = check_counts(
            "video_num_frames", media.video_num_frames, "pixel_values_videos", media.pixel_values_videos
        )
        rate = check_pruning_rate(
            self.video_pruning_rate if media.video_pruning_rate is None else media.video_pruning_rate
        )
        if inputs_embeds is not None and not media.has_pixels:
            return inputs_embeds[:, covered:], None
        if input_ids is None:
            raise ValueError("Pass input_ids. Only a call without pixels can use inputs_embeds alone.")
        embeds = (
            self.get_input_embeddings()(input_ids[:, covered:]) if inputs_embeds is None else inputs_embeds[:, covered:]
        )
        if embeds.shape[1] <= 1 and not media.has_pixels:  # a decoding step, where the model may have chosen any token
            return embeds, None

        batch, length = input_ids.shape
        past = 0 if cache is None else cache.get_seq_length() - covered
        live = live_positions(attention_mask, batch, past, length)
        live = torch.ones_like(input_ids, dtype=torch.bool) if live is None else live.to(input_ids.device)
        images, videos = (
            Slots(kind, live & (input_ids == token), covered, pixels, self.num_image_token)
            for kind, token, pixels in (
                ("image", self.img_context_token_id, media.flagged_tiles()),
                ("video", self.video_context_token_id, media.pixel_values_videos),
            )
        )
        self._check_context(live[:, covered:].sum(dim=1) - (videos.new.sum(dim=1) * rate).ceil(), cache)

        embed = self.extract_feature
        if in_lockstep(self.vision_model, self.mlp1):
            embeds, embed = self._run_tower_once(embeds, images, videos), nn.Identity()
        elif media.has_pixels and (inputs_embeds is not None or embeds.requires_grad):
            embeds = embeds.clone()
        images.fill_images(embeds, embed)
        if not len(videos.wanted):
            return embeds, None
        return embeds, videos.fill_videos(embeds, embed, frames or videos.frames_per_row(input_ids, rate), rate)

    def _run_tower_once(self, embeds: Tensor, *slots: Slots) -> Tensor:
        """Swap the slots' pixels for their features. Without any pixels, a blank tile gets a gradient of zero."""
        size = self.config.force_image_size
        pixels = [each.pixels.to(embeds.device) for each in slots if len(each.pixels)]
        features = self.extract_feature(torch.cat(pixels) if pixels else embeds.new_zeros(1, 3, size, size))
        sizes = [len(each.pixels) for each in slots]
        for each, own in zip(slots, features[: sum(sizes)].split(sizes), strict=True):
            each.pixels = own
        return embeds + features[:0].sum().to(embeds)

    def _check_context(self, new_positions: Tensor, cache: NemotronHCache | None) -> None:
        cached = 0 if cache is None else torch.tensor(cache.starts(len(new_positions)))
        longest, limit = int((new_positions.cpu() + cached).max()), self.config.llm_config.max_position_embeddings
        if longest > limit:
            raise ValueError(
                f"The input has {longest:,} positions after pruning, and the model's context is {limit:,}. Shorten "
                "it, raise video_pruning_rate, or raise config.llm_config.max_position_embeddings."
            )

    def _stack_inputs(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        media: Media,
        cache: NemotronHCache | None,
        **packing: Any,
    ) -> dict[str, Any]:
        """The language model's inputs, in which a pruned position is a masked one. Training prunes only if asked."""
        seq_idx = find_samples(input_ids, inputs_embeds, attention_mask, **packing)
        if self.training and media.video_pruning_rate is None:
            media = media._replace(video_pruning_rate=0.0)
        embeds, kept = self._embed(input_ids, attention_mask, inputs_embeds, media, cache)
        mask = narrow_mask(attention_mask, kept, 0 if cache is None else cache.get_seq_length())
        return {"inputs_embeds": embeds, "attention_mask": mask, "cache": cache, "seq_idx": seq_idx}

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
        **packing: Any,
    ) -> Any:
        """Run the processor's output, or new positions after a cache; returns a `CausalLMOutputWithPast`.

        `attention_mask` covers the cached and the new positions, and may have zeros anywhere. A masked or pruned
        position repeats the output of the last live one before it, so `logits[:, -1]` continues each row.

        `packing` is `seq_idx`, `cu_seq_lens_*` and `max_length_*`. In training, `labels` skip the logits by default.
        """
        config = self.config
        media = Media(pixel_values, num_patches, pixel_values_videos, video_num_frames, video_pruning_rate, image_flags)
        cache = given_hybrid_cache(past_key_values, cache)
        return self.language_model(
            **self._stack_inputs(
                input_ids, attention_mask, inputs_embeds, media, cache, position_ids=position_ids, **packing
            ),
            labels=labels,
            num_items_in_batch=num_items_in_batch,
            skip_logits=skip_logits,
            use_cache=use_cache,
            output_attentions=config.output_attentions if output_attentions is None else output_attentions,
            output_hidden_states=config.output_hidden_states if output_hidden_states is None else output_hidden_states,
            return_dict=config.return_dict if return_dict is None else return_dict,
            logits_to_keep=logits_to_keep,
        )

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, for the processor's output. Returns the caller's ids followed by the new tokens.

        Images and videos are embedded once, here, so beams and return sequences share one run of the tower.
        """
        options = _name_arguments(args, kwargs)
        if "prompt_embeds" in options:  # as another model's assistant
            return super().generate(**options)
        media = Media(*(options.pop(name, None) for name in Media._fields))
        inputs_embeds = options.pop("inputs_embeds", None)
        input_ids, mask = options.get("input_ids"), options.get("attention_mask")
        if input_ids is None:
            options.pop("input_ids", None)
            return super().generate(inputs_embeds=self._embed(None, mask, inputs_embeds, media, None)[0], **options)

        cache = given_hybrid_cache(options.get("past_key_values"), options.get("cache"))
        cached = 0 if cache is None else cache.get_seq_length()
        end = (input_ids if mask is None else mask).shape[-1]
        if cached and end <= cached:
            raise ValueError(
                f"The cache holds {cached} positions, and the input only {end}. Pass the whole sequence so far, with "
                "at least one new token."
            )
        if (device := self.language_model.device).type != "meta":
            input_ids = input_ids.to(device)
        covered = cached if input_ids.shape[1] == end else 0
        embeds, kept = self._embed(input_ids, mask, inputs_embeds, media, cache, covered)
        assistant: Any = options.get("assistant_model")
        if hasattr(assistant, "_embed"):
            own_embeds, own_kept = assistant._embed(input_ids.to(assistant.device), mask, None, media, None)
            options["assistant_prompt"] = {"prompt_embeds": own_embeds, "prompt_kept": own_kept, "prompt_end": end}
        return super().generate(prompt_embeds=embeds, prompt_kept=kept, prompt_end=end, **options)

    def prepare_inputs_for_generation(
        self,
        input_ids: torch.LongTensor,
        inputs_embeds: Tensor | None = None,
        prompt_embeds: Tensor | None = None,
        prompt_kept: Tensor | None = None,
        prompt_end: int = 0,
        assistant_prompt: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Feed the prompt's positions as their embeddings, whether they come at once, in chunks or at every step.

        `assistant_prompt` holds the same three arguments for an assistant of this class, and is not for this model.
        """
        inputs = super().prepare_inputs_for_generation(input_ids, inputs_embeds, **kwargs)
        past = 0 if (cache := inputs.get(CACHE_NAME)) is None else cache.get_seq_length()
        remaining = prompt_end - past
        if prompt_embeds is None or remaining <= 0:
            return inputs
        ids = inputs.pop("input_ids")
        start = prompt_embeds.shape[1] - remaining  # they end with the prompt, and begin after the given cache
        fed = slice(start, start + ids.shape[1])
        inputs["inputs_embeds"] = embeds = prompt_embeds[:, fed]
        if generated := ids.shape[1] - embeds.shape[1]:
            more = self.get_input_embeddings()(ids[:, remaining:])
            inputs["inputs_embeds"] = torch.cat([embeds, more.to(embeds)], dim=1)
        if prompt_kept is not None:
            kept = F.pad(prompt_kept[:, fed], (0, generated), value=True)
            inputs["attention_mask"] = narrow_mask(inputs.get("attention_mask"), kept, past)
        return inputs

    def adjust_generation_fn(self, *args: Any, **kwargs: Any) -> None:
        """Called by `from_pretrained`, to read generation_config.json."""
        super().adjust_generation_fn(*args, **kwargs)  # type: ignore[misc]
        self._stop_at_end_of_turn()

    def _stop_at_end_of_turn(self) -> None:
        """With the published vocabulary, `<SPECIAL_12>` ends an answer even if no file says so."""
        settings = self.generation_config
        if settings.eos_token_id is None:
            settings.eos_token_id = self.config.eos_token_id
        stops = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id or []
        if self.img_context_token_id == PUBLISHED_IMAGE_TOKEN_ID and PUBLISHED_END_OF_TURN_ID not in stops:
            settings.eos_token_id = [*stops, PUBLISHED_END_OF_TURN_ID]


class HeadlessView(nn.Module):
    """The model up to its final norm, for libraries that apply the head themselves.

    It shares the model's modules and is not one of them: registering it would change the tensors' names.
    """

    _tp_plan = _pp_plan = None

    def __init__(self, model: NemotronH_Nano_VL_V2) -> None:
        super().__init__()
        self.config, self._stack_inputs, self.training = model.config, model._stack_inputs, model.training
        self.vision_model, self.mlp1, self.backbone = model.vision_model, model.mlp1, model.language_model.backbone

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        media = Media(pixel_values, *(options.pop(name, None) for name in Media._fields[1:]))
        cache = given_hybrid_cache(options.pop("past_key_values", None), options.pop("cache", None))
        packing = {name: options.pop(name) for name in PACKING_ARGUMENTS if name in options}
        inputs = self._stack_inputs(input_ids, attention_mask, inputs_embeds, media, cache, **packing)
        return self.backbone(**inputs, **options)


def _name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers' `generate` takes the ids first, and the published one the pixels."""
    ids_first = bool(args) and isinstance(args[0], Tensor) and args[0].ndim <= 2
    names = ["input_ids"] if ids_first else ["pixel_values", "pixel_values_videos", "input_ids", "attention_mask"]
    names.append("generation_config")
    if len(args) > len(names):
        raise TypeError(f"generate takes only {', '.join(names)} by position. Name the other arguments.")
    named = dict(zip(names, args, strict=False))
    if "inputs" in kwargs:
        named["input_ids"] = kwargs.pop("inputs")
    return dict(**named, **kwargs)
