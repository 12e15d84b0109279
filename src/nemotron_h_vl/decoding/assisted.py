"""Fit prompt lookup and assistant models to a recurrent state, which has to go back after a rejected draft."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria

from nemotron_h_vl.hf.compat import CACHE_NAME

PROMPT_ARGUMENTS = ("prompt_embeds", "prompt_kept", "prompt_end", "assistant_prompt")
LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer")
LOOP_ARGUMENTS += ("assistant_model", "assistant_tokenizer")  # type: ignore[assignment]
REFUSED_OPTIONS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "assistant_early_exit")


def check_draft_options(input_ids: Tensor, arguments: dict[str, Any]) -> None:
    config, mask = arguments["generation_config"], arguments.get("attention_mask")
    refused = [name for name in REFUSED_OPTIONS if getattr(config, name)]
    refused += ["cache_implementation='static'"] * (config.cache_implementation == "static")
    if refused:
        raise ValueError(f"Prompt lookup and assistant models do not work with {', '.join(refused)}.")
    if len(input_ids) != 1:
        raise ValueError(f"Prompt lookup and assistant models take one row at a time, not {len(input_ids)}.")
    cached = arguments[CACHE_NAME].get_seq_length()
    if input_ids.shape[1] <= cached or (mask is not None and mask.shape != input_ids.shape):
        raise ValueError("Prompt lookup and assistant models need the input_ids of the whole sequence so far.")


def begin_journal(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> None:
    """Run the prompt up to its last position, and only then start the journal, which keeps every layer's inputs."""
    cache = arguments[CACHE_NAME]
    if (new := input_ids.shape[1] - 1 - cache.get_seq_length()) > 0:
        inputs = {name: value for name, value in arguments.items() if name not in LOOP_ARGUMENTS}
        inputs |= {
            name: inputs[name][:, :-1] for name in ("attention_mask", "position_ids") if inputs.get(name) is not None
        }
        model(
            **model.prepare_inputs_for_generation(
                input_ids[:, :-1], next_sequence_length=new, is_first_iteration=True, **inputs
            )
        )
    cache.journal = []


def assistant_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """The target's embeddings of the prompt mean nothing to an assistant, which gets its own or none."""
    shared = {name: value for name, value in arguments.items() if name not in PROMPT_ARGUMENTS}
    own: dict[str, Any] = arguments.get("assistant_prompt") or {}
    return shared | own


def shorten_drafts(drafter: Any, media_ids: Collection[int], stop_strings: Any, tokenizer: Any) -> Any:
    """A draft ends ahead of a media token, for which there are no pixels.

    It also ends ahead of a stop string, for which transformers looks only at the end of an accepted draft.
    """
    if stop_strings and hasattr(drafter, "generation_config"):  # an assistant's, which gets no tokenizer
        drafter.generation_config.stop_strings = None
    stops, get_candidates = stop_strings and StopStringCriteria(tokenizer, stop_strings), drafter.get_candidates

    def get_shortened(input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        ids, logits = get_candidates(input_ids, **kwargs)
        known = input_ids.shape[1]
        for end, token in enumerate(ids[0, known:].tolist(), known):
            if token in media_ids or (stops and torch.any(stops(ids[:, : end + 1], None))):
                return ids[:, :end], None if logits is None or end == known else logits[:, : end - known]
        return ids, logits

    drafter.get_candidates = get_shortened
    return drafter
