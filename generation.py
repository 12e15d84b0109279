"""Fit transformers' `generate` to the hybrid cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig
from transformers.generation.configuration_utils import GenerationMode

from .compat import CACHE_NAME
from .hybrid_cache import NemotronHCache


def given_cache(past_key_values: Any, cache: Any) -> NemotronHCache | None:
    """The cache that a caller passed under either of its names."""
    if past_key_values is not None and cache is not None:
        raise ValueError("`past_key_values` and `cache` are two names for one argument. Pass only one.")
    given: NemotronHCache | None = past_key_values if cache is None else cache
    # Not isinstance: remote code and the installed package each have their own copy of the class.
    if given is not None and not hasattr(given, "live_lengths"):
        raise TypeError(
            f"This model keeps its state in a NemotronHCache, not a {type(given).__name__}. Pass the cache that an "
            "earlier call returned, or none."
        )
    return given


class HybridGenerationMixin(GenerationMixin):
    config: PreTrainedConfig

    def generate(self, *args: Any, past_key_values: Any = None, cache: Any = None, **kwargs: Any) -> Any:
        if (given := given_cache(past_key_values, cache)) is not None:
            kwargs[CACHE_NAME] = given
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: torch.LongTensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # it is for stop strings, but `generate` passes it on to `forward` too
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        return inputs

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError(
                "assistant_model and prompt_lookup_num_tokens are not supported: they rewind the cache, and a "
                "recurrent state cannot be rewound."
            )
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported: this model has "
                "a cache of its own. Leave the option out."
            )
        if CACHE_NAME not in model_kwargs and generation_config.use_cache:
            model_kwargs[CACHE_NAME] = NemotronHCache(self.config)
        elif CACHE_NAME in model_kwargs and not generation_config.use_cache:
            raise ValueError("A cache was passed together with use_cache=False. Leave out one of them.")
