"""Fit transformers' `generate` to Parse: the page ahead of the prompt, the context's end, and the draft head."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.decoder import ParseCache
from nemotron_h_vl.parse.repetition import LoopBreaker
from nemotron_h_vl.parse.speculative import Drafter

# Where drafting was measured to be faster; see docs/benchmarks.md.
DRAFTS_BY_DEFAULT = {("cpu", torch.float32)}


class ContextEnd(StoppingCriteria):
    """Each page leaves its own room for text."""

    def __init__(self, max_lengths: Tensor) -> None:
        self.max_lengths = max_lengths

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        is_full = self.max_lengths.to(input_ids.device) <= input_ids.shape[1]
        return is_full.repeat_interleave(len(input_ids) // len(is_full))  # for beams and return sequences


class ParseGenerationMixin(GenerationMixin):
    config: NemotronParseConfig
    lm_head: Any
    _embed_pages: Callable[..., tuple[Tensor, Tensor]]

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        use_mtp: bool | None = None,
        break_loops: bool = False,
        **options: Any,
    ) -> Any:
        """transformers' `generate`, for the processor's output. Returns the prompt's ids followed by the new tokens.

        `use_mtp` drafts with the multi-token prediction head, for one page at a time; with `return_dict_in_generate`,
        the result has `draft_stats`. `break_loops` ends a block in which a few tokens keep repeating.
        """
        ids: Any = options.pop("inputs", None) if input_ids is None else input_ids
        if not isinstance(ids, Tensor) or not ids.numel() or options.get("inputs_embeds") is not None:
            raise ValueError(
                "generate needs input_ids. Give the processor text=processor.default_prompt and return_tensors='pt'."
            )
        if any(options.pop(name, None) is not None for name in ("past_key_values", "cache")):
            raise ValueError("Parse's generate starts from the page. To continue a cache, call forward.")
        choices = (use_mtp, getattr(generation_config, "use_mtp", None), self.generation_config.use_mtp)
        use_mtp = next((choice for choice in choices if choice is not None), None)
        # transformers would take the option for its own loop, which needs heads of another kind.
        if generation_config is None:
            options["use_mtp"] = False
        else:
            generation_config = copy.copy(generation_config)
            generation_config.use_mtp = False
        if use_mtp is None:
            table = self.lm_head.weight
            drafter = Drafter(is_required=False) if (table.device.type, table.dtype) in DRAFTS_BY_DEFAULT else None
        else:
            drafter = Drafter(is_required=True) if check_switch("use_mtp", use_mtp) else None
        if check_switch("break_loops", break_loops):
            breaker = LoopBreaker(self.config.class_token_start_idx, ids.shape[1])
            options["logits_processor"] = LogitsProcessorList([*(options.get("logits_processor") or ()), breaker])

        if options.get("attention_mask") is None:
            options["attention_mask"] = torch.as_tensor(ids != self.config.pad_token_id).long()
        live = options["attention_mask"].bool()
        page = [options.pop(name, None) for name in ("pixel_values", "image_sizes", "content_sizes")]
        rows, live_rows = self._embed_pages(live, *page)  # once, so that beams share the tower's work
        room = self.config.max_sequence_length - live_rows.sum(dim=1) - live.sum(dim=1)
        if not room.all():
            raise ValueError("A page and its prompt leave no room for an answer. Raise config.max_sequence_length.")
        end = ContextEnd(ids.shape[1] + room)
        options["stopping_criteria"] = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), end])

        output: Any = super().generate(
            ids, generation_config, _rows=rows, _live_rows=live_rows, _drafter=drafter, **options
        )
        if not isinstance(output, Tensor):
            output.draft_stats = drafter.stats if drafter and drafter.hidden is not None else None
        return output

    def prepare_inputs_for_generation(self, input_ids: torch.LongTensor, **kwargs: Any) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # it is for stop strings, but `generate` passes it on to `forward` too
        if (cache := kwargs.get(CACHE_NAME)) is not None and cache.get_seq_length():
            kwargs["attention_mask"] = None  # a generated token is live, and reading that would make the host wait
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, **kwargs)
        return inputs

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        """This is the first place where all the options are settled."""
        settings, kind = generation_config, generation_config.cache_implementation
        unsupported = {
            "an assistant or prompt lookup, only use_mtp": generation_mode == GenerationMode.ASSISTED_GENERATION,
            f"cache_implementation={kind!r}": kind not in (None, "dynamic"),
            "guidance_scale": settings.guidance_scale not in (None, 1),
            "compile_config": settings.compile_config is not None,
            "prefill_chunk_size": settings.prefill_chunk_size is not None,
        }
        if refused := [name for name, is_asked in unsupported.items() if is_asked]:
            raise ValueError(f"Parse does not support {refused[0]}. Leave it out.")
        if settings.use_cache:
            model_kwargs[CACHE_NAME] = ParseCache(self.config.decoder.decoder_layers)
        needs = {
            "a checkpoint that has the draft head": self.config.num_extra_heads,
            "one page at a time": batch_size == 1,
            "one beam and one sequence": max(settings.num_beams or 1, settings.num_return_sequences or 1) == 1,
            "the cache": settings.use_cache,
        }
        if (drafter := model_kwargs["_drafter"]) and (unmet := [need for need, is_met in needs.items() if not is_met]):
            if drafter.is_required:
                raise ValueError(f"use_mtp=True needs {unmet[0]}.")
            model_kwargs["_drafter"] = None
