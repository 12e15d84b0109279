"""Fit transformers' `generate` to Parse: the page ahead of the prompt, the context's end, and draft tokens."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from nemotron_h_vl.decoding.generation import DecodingMixin
from nemotron_h_vl.decoding.speculative import Speculation
from nemotron_h_vl.hf.generation import DecodingLoop, choose_option, is_derived_from_model_config
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.head import apply_head
from nemotron_h_vl.media.limits import check_switch, positive_integer
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.decoder import ParseCache, ParseDecoder
from nemotron_h_vl.parse.repetition import LoopBreaker
from nemotron_h_vl.parse.text_drafts import TextDrafter

# The published generation_config.json, for a model that has none.
PUBLISHED_SETTINGS = {"max_new_tokens": 9000, "repetition_penalty": 1.1, "forced_eos_token_id": 2}
# Where the draft head was measured to be faster; see docs/benchmarks.md.
SPECULATES_BY_DEFAULT = {("cpu", torch.float32)}
# The most in a step. With its own token they fill two tiles of the CPU kernel, in under twice one token's time.
DRAFT_TOKENS = 11


@dataclass(frozen=True)
class DraftOptions:
    """Those of `generate`, on their way to `prepare_cache`."""

    use_mtp: bool | None
    ids: list[int] | None
    most_tokens: int


def speculates_by_default(head: nn.Linear) -> bool:
    return (head.weight.device.type, head.weight.dtype) in SPECULATES_BY_DEFAULT


class ContextEnd(StoppingCriteria):
    """Each page leaves its own room for text."""

    def __init__(self, max_lengths: Tensor) -> None:
        self.max_lengths = max_lengths

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        is_full = self.max_lengths.to(input_ids.device) <= input_ids.shape[1]
        return is_full.repeat_interleave(len(input_ids) // len(is_full))  # for beams and return sequences


class ParseGenerationMixin(DecodingMixin):
    config: NemotronParseConfig
    decoder: ParseDecoder
    lm_head: nn.Linear
    embed_pages: Callable[[BatchLayout, Tensor | None, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]

    @property
    def capturable_decoder(self) -> ParseDecoder:
        return self.decoder

    def new_cache(self) -> ParseCache:
        return self.decoder.new_cache()

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        use_mtp: bool | None = None,
        break_loops: bool | None = None,
        draft_ids: Sequence[int] | Tensor | None = None,
        num_draft_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """transformers' `generate`, for the processor's output. Returns the prompt's ids followed by the new tokens.

        `use_mtp` decodes speculatively with the multi-token prediction head, for one page at a time. `draft_ids`, from
        `processor.draft_ids(text)`, add up to `num_draft_tokens` guesses a step from a text that is probably on the
        page. With `return_dict_in_generate`, the result has `draft_stats`. `break_loops` ends a block that keeps
        repeating itself.
        """
        ids = options.pop("inputs", None) if input_ids is None else input_ids
        if not isinstance(ids, Tensor) or not ids.numel() or options.get("inputs_embeds") is not None:
            raise ValueError(
                "generate needs input_ids. Give the processor text=processor.default_prompt and return_tensors='pt'."
            )
        for name in ("past_key_values", "cache"):
            if options.pop(name, None) is not None:
                raise ValueError("Parse's generate starts from the page. To continue a cache, call forward.")

        options["_drafts"] = DraftOptions(
            use_mtp=self._choose_switch("use_mtp", use_mtp, generation_config),
            ids=None if draft_ids is None else self._check_draft_ids(draft_ids),
            most_tokens=self._choose_draft_tokens(num_draft_tokens, has_text=draft_ids is not None),
        )
        # transformers would take the option for its own loop, which needs heads of another kind.
        if generation_config is None:
            options["use_mtp"] = False
        else:
            generation_config = copy.copy(generation_config)
            generation_config.use_mtp = False
        if self._choose_switch("break_loops", break_loops, generation_config):
            breaker = LoopBreaker(self.config.class_token_start_idx, ids.shape[1])
            options["logits_processor"] = LogitsProcessorList([*(options.get("logits_processor") or ()), breaker])
        self._encode_pages_once(ids, options)
        return super().generate(ids, generation_config, **options)

    def _choose_switch(self, name: str, given: bool | None, settings: GenerationConfig | None) -> bool | None:
        choice = choose_option(name, given, settings, self.generation_config)
        return None if choice is None else check_switch(name, choice)

    def _check_draft_ids(self, draft_ids: Sequence[int] | Tensor) -> list[int]:
        ids = draft_ids.tolist() if isinstance(draft_ids, Tensor) else list(draft_ids)
        tokens = range(self.config.decoder.vocab_size)
        if not all(isinstance(token, int) and token in tokens for token in ids):
            raise ValueError("draft_ids must be one page's token ids, in a flat list. Pass processor.draft_ids(text).")
        return ids

    def _choose_draft_tokens(self, given: int | None, has_text: bool) -> int:
        if given is None:
            return DRAFT_TOKENS
        if not has_text:
            raise ValueError("num_draft_tokens needs draft_ids: the head alone guesses one token. Leave it out.")
        return positive_integer("num_draft_tokens", given)

    def _encode_pages_once(self, ids: Tensor, options: dict[str, Any]) -> None:
        """Replace the pixels among the options with visual rows, so that beams share the vision encoder's work."""
        if options.get("attention_mask") is None:
            options["attention_mask"] = torch.as_tensor(ids != self.config.pad_token_id).long()
        layout = BatchLayout.of(ids, options["attention_mask"], None)
        page_rows, page_mask = self.embed_pages(
            layout,
            options.pop("pixel_values", None),
            options.pop("image_sizes", None),
            options.pop("content_sizes", None),
        )
        options["_page_rows"] = page_rows
        options["_page_mask"] = page_mask

        used = page_mask.sum(dim=1) + layout.mask(page_mask.device).sum(dim=1)
        room = self.config.max_sequence_length - used
        if not room.all():
            raise ValueError("A page and its prompt leave no room for an answer. Raise config.max_sequence_length.")
        context_end = ContextEnd(ids.shape[1] + room.to(ids.device))
        options["stopping_criteria"] = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), context_end])

    def prepare_cache(
        self, settings: GenerationConfig, model_arguments: dict[str, Any], mode: GenerationMode, batch_size: int
    ) -> None:
        kind = settings.cache_implementation
        unsupported = {
            "an assistant or prompt lookup, only use_mtp": mode == GenerationMode.ASSISTED_GENERATION,
            f"cache_implementation={kind!r}": kind not in (None, "dynamic", "static"),
            "guidance_scale": settings.guidance_scale not in (None, 1),
            "prefill_chunk_size": settings.prefill_chunk_size is not None,
        }
        for name, is_asked_for in unsupported.items():
            if is_asked_for:
                raise ValueError(f"Parse does not support {name}. Leave it out.")
        super().prepare_cache(settings, model_arguments, mode, batch_size)
        speculation = self._choose_speculation(model_arguments.pop("_drafts"), settings, batch_size)
        if speculation is not None:
            model_arguments["_speculation"] = speculation

    def _choose_speculation(
        self, drafts: DraftOptions, settings: GenerationConfig, batch_size: int
    ) -> Speculation | None:
        needs = {
            "one page at a time": batch_size == 1,
            "one beam and one sequence": max(settings.num_beams or 1, settings.num_return_sequences or 1) == 1,
            "the cache": settings.use_cache,
        }
        unmet = [need for need, is_met in needs.items() if not is_met]
        if drafts.ids is not None and unmet:
            raise ValueError(f"draft_ids need {unmet[0]}.")
        if not self.config.num_extra_heads:
            unmet.insert(0, "a checkpoint that has the draft head")
        if drafts.use_mtp and unmet:
            raise ValueError(f"use_mtp=True needs {unmet[0]}.")

        uses_head = not unmet and speculates_by_default(self.lm_head) if drafts.use_mtp is None else drafts.use_mtp
        head = self._guess_next_token if uses_head else None
        if drafts.ids is not None:
            drafter = TextDrafter(drafts.ids, drafts.most_tokens, head)
            return Speculation(drafter, drafts.most_tokens, drafter.lookup.add)
        return None if head is None else Speculation(head)

    def _guess_next_token(self, hidden: Tensor, token: Tensor) -> Tensor:
        guess = self.decoder.look_ahead(hidden, self.decoder.embed_tokens(token))
        return apply_head(self.lm_head, guess).argmax(dim=-1)

    def run_decoding_loop(self, loop: DecodingLoop) -> Any:
        output = super().run_decoding_loop(loop)
        if not isinstance(output, Tensor):
            speculation = loop.arguments.get("_speculation")
            output.draft_stats = None if speculation is None else speculation.stats
        return output

    # `generate` refuses an argument that is neither in this signature nor in that of `forward`.
    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, _drafts: DraftOptions | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds, **kwargs)

    def adjust_generation_fn(self, *args: Any, **kwargs: Any) -> None:
        """Without a generation_config.json, transformers would end each page after 20 tokens."""
        super().adjust_generation_fn(*args, **kwargs)  # type: ignore[misc]
        settings = self.generation_config
        if is_derived_from_model_config(settings) and not (settings.max_new_tokens or settings.max_length):
            settings.update(**PUBLISHED_SETTINGS, defaults_only=True)
