"""Fit transformers' `generate` to the hybrid cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from .compat import CACHE_NAME
from .hybrid_cache import Bookmark, NemotronHCache
from .padding import narrow_mask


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


class PaddingEraser(StoppingCriteriaList):
    """`generate` feeds padding to a row that has ended. This watches its criteria, and takes that out of the cache."""

    def __init__(self, criteria: StoppingCriteriaList, cache: NemotronHCache, config: GenerationConfig) -> None:
        super().__init__(criteria)
        self.cache, self.pads = cache, any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.ended: set[int] = set()
        self.bookmarks: dict[int, Bookmark] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        # A row that ended in the step before has just been fed its last token.
        self.bookmarks |= {row: self.cache.bookmark(row) for row in self.ended - self.bookmarks.keys()}
        self.latest_tokens = input_ids[:, -1]
        done = super().__call__(input_ids, scores, **kwargs)
        if self.pads:
            self.ended.update(done.nonzero()[:, 0].tolist())
        return done

    def finish(self) -> None:
        if self.bookmarks:
            self.cache.next_padding = padding = torch.full_like(self.latest_tokens, -1)
            for row, bookmark in self.bookmarks.items():
                self.cache.rewind(row, bookmark)
                padding[row] = self.latest_tokens[row]


class BeamEraser(StoppingCriteriaList):
    """The beams in the cache at the end are not the sequences that were returned, so it goes back to the prompt."""

    def __init__(self, criteria: StoppingCriteriaList, cache: NemotronHCache, config: GenerationConfig) -> None:
        super().__init__(criteria)
        self.cache, self.beams, self.returned = cache, config.num_beams or 1, config.num_return_sequences or 1
        self.bookmarks: dict[int, Bookmark] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if not self.bookmarks:
            self.prompt_length = self.cache.positions_seen
            self.bookmarks = {row: self.cache.bookmark(row) for row in range(0, self.cache.batch_size, self.beams)}
        return super().__call__(input_ids, scores, **kwargs)

    def finish(self) -> None:
        for row, bookmark in self.bookmarks.items():
            self.cache.rewind(row, bookmark)
        self.cache.positions_seen = self.prompt_length
        self.cache.batch_select_indices(torch.tensor(list(self.bookmarks)).repeat_interleave(self.returned))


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
        cache, ids = inputs.get(CACHE_NAME), inputs.get("input_ids")
        if cache is None or ids is None:
            return inputs
        mask, past = inputs.get("attention_mask"), cache.get_seq_length()
        if past and mask is not None and mask.shape[-1] == ids.shape[1]:
            raise ValueError(
                f"attention_mask leaves out the cache's {past} positions. If prefill_chunk_size is set, unset it: "
                "this release of transformers cannot use it after a cache."
            )
        if cache.next_padding is not None:
            live = torch.ones_like(ids, dtype=torch.bool)
            live[:, 0] = ids[:, 0] != cache.next_padding.to(ids.device)
            inputs["attention_mask"] = narrow_mask(mask, live, past)
        return inputs

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        return _decode(super()._sample, PaddingEraser, *args, **kwargs)  # type: ignore[misc]

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return _decode(super()._beam_search, BeamEraser, *args, **kwargs)  # type: ignore[misc]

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
        given = model_kwargs.get(CACHE_NAME)
        if not generation_config.use_cache:
            if given is not None:
                raise ValueError("A cache was passed together with use_cache=False. Leave out one of them.")
            return
        cache = model_kwargs[CACHE_NAME] = NemotronHCache(self.config) if given is None else given
        cache._is_user_defined = given is not None
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if copies > 1 and cache.batch_size == batch_size:
            cache.batch_repeat_interleave(copies)


def _decode(
    loop: Callable[..., Any],
    eraser: type[PaddingEraser | BeamEraser],
    *args: Any,
    stopping_criteria: StoppingCriteriaList,
    **kwargs: Any,
) -> Any:
    """Run one of transformers' decoding loops, and leave the cache fit to continue the returned sequences."""
    cache, config = kwargs.get(CACHE_NAME), kwargs["generation_config"]
    if cache is None or not (cache._is_user_defined or config.return_dict_in_generate):
        return loop(*args, stopping_criteria=stopping_criteria, **kwargs)
    watched = eraser(stopping_criteria, cache, config)
    output = loop(*args, stopping_criteria=watched, **kwargs)
    watched.finish()
    return output
