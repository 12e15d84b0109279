"""Fit transformers' `generate` to the hybrid cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from nemotron_h_vl.decoding.assisted import assistant_arguments, begin_journal, check_draft_options, shorten_drafts
from nemotron_h_vl.decoding.static_step import static_steps_if_asked
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hybrid.cache import Bookmark, NemotronHCache, given_hybrid_cache
from nemotron_h_vl.layers.padding import narrow_mask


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
        if (given := given_hybrid_cache(past_key_values, cache)) is not None:
            kwargs[CACHE_NAME] = given
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: torch.LongTensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # it is for stop strings, but `generate` passes it on to `forward` too
        cache, is_first = kwargs.get(CACHE_NAME), kwargs.get("is_first_iteration")
        if cache is not None and cache.journal is not None:  # at first, the loop for drafts would repeat the prompt
            kwargs["next_sequence_length"] = input_ids.shape[1] - cache.get_seq_length()
        if kwargs.get("next_sequence_length") == 1 and not is_first:
            # A generated token is live. Reading that from the mask would make the host wait for the device.
            kwargs["attention_mask"] = kwargs["position_ids"] = None
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        if cache is None or (ids := inputs.get("input_ids")) is None:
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

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:  # type: ignore[override]
        if kwargs["generation_config"].is_assistant and kwargs[CACHE_NAME].journal is None:
            begin_journal(self, input_ids, kwargs)
        return self._decode(super()._sample, PaddingEraser, input_ids, kwargs)  # type: ignore[misc]

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._decode(super()._beam_search, BeamEraser, input_ids, kwargs)  # type: ignore[misc]

    def _decode(
        self,
        loop: Callable[..., Any],
        eraser: type[PaddingEraser | BeamEraser],
        input_ids: Tensor,
        arguments: dict[str, Any],
    ) -> Any:
        """Run one of transformers' decoding loops, and leave the cache fit to continue the returned sequences."""
        cache, config = arguments.get(CACHE_NAME), arguments["generation_config"]
        watched = None
        if cache is not None and (cache._is_user_defined or config.return_dict_in_generate):
            arguments["stopping_criteria"] = watched = eraser(arguments["stopping_criteria"], cache, config)
        with static_steps_if_asked(self, cache, config, input_ids.shape[1]):
            output = loop(input_ids, **arguments)
        if watched is not None:
            watched.finish()
        return output

    # `generate` looks in this signature for the arguments that are not the model's.
    def _assisted_decoding(  # type: ignore[override]
        self, input_ids: Tensor, inputs_tensor: Tensor | None = None, **kwargs: Any
    ) -> Any:
        check_draft_options(input_ids, kwargs)
        try:
            begin_journal(self, input_ids, kwargs)
            return super()._assisted_decoding(input_ids, inputs_tensor=inputs_tensor, **kwargs)  # type: ignore[arg-type,misc]
        finally:
            kwargs[CACHE_NAME].journal = None

    def _get_candidate_generator(self, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:  # type: ignore[override]
        drafter = super()._get_candidate_generator(model_kwargs=assistant_arguments(model_kwargs), **kwargs)  # type: ignore[misc]
        media_ids = [getattr(self, f"{kind}_context_token_id", -1) for kind in ("img", "video")]
        return shorten_drafts(drafter, media_ids, kwargs["generation_config"].stop_strings, kwargs["target_tokenizer"])

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        """`forward` as a whole does not compile. `StaticSteps` takes the `compile_config`."""
        return False

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        kind = generation_config.cache_implementation
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f"cache_implementation={kind!r} is not supported. Choose 'static', or leave it out.")
        if generation_config.compile_config is not None and kind != "static":
            raise ValueError("compile_config needs cache_implementation='static'.")
        if kind == "static" and generation_config.output_attentions:
            raise ValueError("output_attentions does not work with cache_implementation='static'. Leave out one.")
        given = model_kwargs.get(CACHE_NAME)
        if not generation_config.use_cache:
            if given is not None or kind == "static" or generation_mode == GenerationMode.ASSISTED_GENERATION:
                raise ValueError("use_cache=False rules out a given cache, a static one and drafts. Leave it out.")
            return
        cache = model_kwargs[CACHE_NAME] = NemotronHCache(self.config) if given is None else given
        cache._is_user_defined = given is not None
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if copies > 1 and cache.batch_size == batch_size:
            cache.batch_repeat_interleave(copies)
