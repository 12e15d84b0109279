"""`generate` for the processor's output: the prompt is embedded once, and then fed as embeddings."""

from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.decoding.generation import narrow_mask
from nemotron_h_vl.decoding.rollback import run_reversibly
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.generation import choose_option
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.hybrid.generation import HybridGenerationMixin
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM, NemotronHModel
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import given_cache
from nemotron_h_vl.layers.modalities import MASKED_ID
from nemotron_h_vl.multimodal.embedding import NEEDS_IDS, Embedder, Media, embed_inputs

# They are separate arguments because `generate` repeats tensors for beams, but nothing inside another object.
PROMPT_ARGUMENTS = ("prompt_embeds", "prompt_kept", "prompt_end")


class MultimodalGenerationMixin(HybridGenerationMixin):
    language_model: NemotronHForCausalLM
    media_class: ClassVar[type[Media]]

    @property
    def capturable_decoder(self) -> NemotronHModel:
        return self.language_model.backbone

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, for the processor's output. Returns the caller's ids followed by the new tokens.

        The media are embedded once, here, so beams and return sequences share one run of the encoders.
        """
        options = _name_arguments(args, kwargs)
        if "prompt_embeds" in options:  # as another model's assistant
            return super().generate(**options)
        configs = (options.get("generation_config"), self.generation_config)
        options["video_pruning_rate"] = choose_option("video_pruning_rate", options.get("video_pruning_rate"), *configs)
        media = self.media_class.take_from(options)
        inputs_embeds = options.pop("inputs_embeds", None)
        input_ids = options.get("input_ids")
        if input_ids is None:
            if inputs_embeds is None or not media.is_empty:
                raise ValueError(NEEDS_IDS)
            options.pop("input_ids", None)
            return super().generate(inputs_embeds=inputs_embeds, **options)

        mask = options.get("attention_mask")
        cache = given_cache(NemotronHCache, options.get("past_key_values"), options.get("cache"))
        options |= self.embed_prompt(input_ids, mask, inputs_embeds, media, cache)
        assistant = options.get("assistant_model")
        if assistant is not None and hasattr(assistant, "embed_prompt"):
            options["assistant_prompt"] = assistant.embed_prompt(input_ids, mask, None, media, None)
        return super().generate(**options)

    def embed_prompt(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        media: Media,
        cache: NemotronHCache | None,
    ) -> dict[str, Any]:
        """The `PROMPT_ARGUMENTS`, for what the cache lacks. The ids are the whole sequence, or only that part."""
        cached = 0 if cache is None else cache.get_seq_length()
        end = (input_ids if attention_mask is None else attention_mask).shape[-1]
        if cached and end <= cached:
            raise ValueError(
                f"The cache holds {cached} positions, and the input only {end}. Pass the whole sequence so far, with "
                "at least one new token."
            )
        if cached and end == cached + 1 and inputs_embeds is None and media.is_empty:
            return {}  # as in any decoding step
        if self.language_model.device.type != "meta":
            input_ids = input_ids.to(self.language_model.device)

        cached_ids = None
        if cached and input_ids.shape[1] == end:
            cached_ids, input_ids = input_ids.split([cached, end - cached], dim=1)
            if inputs_embeds is not None:
                inputs_embeds = inputs_embeds[:, cached:]
        layout = BatchLayout.of(input_ids, attention_mask, cache)
        if cached_ids is not None and attention_mask is not None:
            cached_ids = cached_ids.where(attention_mask[:, :cached].to(cached_ids.device).bool(), MASKED_ID)
        prompt = embed_inputs(cast(Embedder, self), input_ids, inputs_embeds, media, layout, cached_ids)
        return {"prompt_embeds": prompt.embeds, "prompt_kept": prompt.kept, "prompt_end": end}

    def arguments_for_assistant(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """This model's embeddings of the prompt mean nothing to an assistant, which gets its own or none."""
        shared = super().arguments_for_assistant(arguments)
        own: dict[str, Any] = shared.pop("assistant_prompt", {})
        return {name: value for name, value in shared.items() if name not in PROMPT_ARGUMENTS} | own

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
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
        cache = inputs.get(CACHE_NAME)
        past = 0 if cache is None else cache.get_seq_length()
        remaining = prompt_end - past
        embed_tokens: nn.Module = self.language_model.backbone.embeddings
        if prompt_embeds is None or remaining <= 0:
            if inputs.get("_runner") is run_reversibly:
                # The model may have written a media token, which among several ids would ask for pixels.
                inputs["inputs_embeds"] = embed_tokens(inputs.pop("input_ids"))
            return inputs

        ids = inputs.pop("input_ids")
        start = prompt_embeds.shape[1] - remaining  # they end with the prompt, and begin after the given cache
        fed = slice(start, start + ids.shape[1])
        embeds = prompt_embeds[:, fed]
        generated = ids.shape[1] - embeds.shape[1]
        if generated:
            embeds = torch.cat([embeds, embed_tokens(ids[:, remaining:]).to(embeds)], dim=1)
        inputs["inputs_embeds"] = embeds
        if prompt_kept is not None:
            kept = F.pad(prompt_kept[:, fed], (0, generated), value=True)
            inputs["attention_mask"] = narrow_mask(inputs.get("attention_mask"), kept, past)
        return inputs


def _name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers' `generate` takes the ids first, and the published one the pixels."""
    if args and isinstance(args[0], Tensor) and args[0].ndim <= 2:
        names = ["input_ids", "generation_config"]
    else:
        names = ["pixel_values", "pixel_values_videos", "input_ids", "attention_mask", "generation_config"]
    if len(args) > len(names):
        raise TypeError(f"generate takes only {', '.join(names)} by position. Name the other arguments.")
    named = dict(zip(names, args, strict=False))
    if "inputs" in kwargs:
        named["input_ids"] = kwargs.pop("inputs")
    return dict(**named, **kwargs)
