"""Speculative decoding with transformers' sources of draft tokens: prompt lookup and assistant models."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, StopStringCriteria
from transformers.generation.candidate_generator import CandidateGenerator

from nemotron_h_vl.decoding.rollback import run_reversibly
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.generation import DecodingLoop

REFUSED_OPTIONS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "assistant_early_exit")
# Runs the model on the last so many of these ids, with these arguments.
Prefill = Callable[[Tensor, int, dict[str, Any]], None]


def decode_as_target(loop: DecodingLoop, prefill: Prefill) -> Any:
    """The model checks the draft tokens, and transformers crops the rejected ones from its cache."""
    _check_options(loop)
    cache = loop.arguments[CACHE_NAME]
    try:
        _prefill_all_but_last(loop, prefill)
        loop.arguments["_runner"] = run_reversibly
        return loop.run()
    finally:
        cache.past_calls.clear()


def decode_as_assistant(loop: DecodingLoop, prefill: Prefill) -> Any:
    """The model writes draft tokens for another. transformers crops the rejected ones before it calls again."""
    if not loop.arguments[CACHE_NAME].get_seq_length():
        _prefill_all_but_last(loop, prefill)
    loop.arguments["_runner"] = run_reversibly
    return loop.run()


def _check_options(loop: DecodingLoop) -> None:
    refused = [name for name in REFUSED_OPTIONS if getattr(loop.config, name)]
    if loop.config.cache_implementation == "static":
        refused.append("cache_implementation='static'")
    if refused:
        raise ValueError(f"Prompt lookup and assistant models do not work with {', '.join(refused)}.")

    batch, length = loop.input_ids.shape
    if batch != 1:
        raise ValueError(f"Prompt lookup and assistant models take one row at a time, not {batch}.")
    mask = loop.arguments.get("attention_mask")
    mask_is_longer = mask is not None and mask.shape != loop.input_ids.shape
    if length <= loop.arguments[CACHE_NAME].get_seq_length() or mask_is_longer:
        raise ValueError("Prompt lookup and assistant models need the input_ids of the whole sequence so far.")


def _prefill_all_but_last(loop: DecodingLoop, prefill: Prefill) -> None:
    """The prompt is never taken back, and a reversible call on it would hold every layer's inputs."""
    arguments = loop.model_arguments
    new = loop.input_ids.shape[1] - 1 - arguments[CACHE_NAME].get_seq_length()
    if new <= 0:
        return
    for name in ("attention_mask", "position_ids"):
        if arguments.get(name) is not None:
            arguments[name] = arguments[name][:, :-1]
    prefill(loop.input_ids[:, :-1], new, arguments)


def shorten_drafts(
    source: CandidateGenerator,
    media_ids: Collection[int],
    stop_strings: str | list[str] | None,
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    """A draft ends ahead of a media token, for which there are no pixels.

    It also ends ahead of a stop string, for which transformers looks only at the end of an accepted draft.
    """
    stops = None
    if stop_strings and tokenizer is not None:
        stops = StopStringCriteria(tokenizer, stop_strings)
        if hasattr(source, "generation_config"):  # an assistant's, which gets no tokenizer
            source.generation_config.stop_strings = None
    get_candidates: Callable[..., tuple[Tensor, Tensor | None]] = source.get_candidates

    def get_shortened(input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        ids, logits = get_candidates(input_ids, **kwargs)
        known = input_ids.shape[1]
        for count, token in enumerate(ids[0, known:].tolist()):
            end = known + count
            if token in media_ids or (stops is not None and torch.any(stops(ids[:, : end + 1], None))):
                kept_logits = None if logits is None or count == 0 else logits[:, :count]
                return ids[:, :end], kept_logits
        return ids, logits

    source.get_candidates = get_shortened  # type: ignore[method-assign,assignment]
