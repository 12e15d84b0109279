"""A request's sampling fields -> options of `generate`. What it leaves out comes from the generation config."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, RepetitionPenaltyLogitsProcessor

from nemotron_h_vl.server.requests import ChatRequest

LOWEST_TEMPERATURE = 1e-5  # below it, the logits could overflow
NEUTRAL = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}


def sampling_options(request: ChatRequest, defaults: GenerationConfig) -> dict[str, Any]:
    """`generate` would apply a repetition penalty ahead of the log-probabilities, so `penalties` has it instead."""
    options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    given = request.model_dump(include=set(NEUTRAL), exclude_none=True)
    if given.get("top_k") == -1:  # vLLM's word for all
        given["top_k"] = 0

    temperature = request.temperature
    if temperature is None:
        narrows_sampling = any(value != NEUTRAL[name] for name, value in given.items())
        temperature = (defaults.temperature or 1.0) if defaults.do_sample or narrows_sampling else 0.0
    if temperature < LOWEST_TEMPERATURE:
        return options
    configured = {name: getattr(defaults, name) or neutral for name, neutral in NEUTRAL.items()}
    return options | configured | given | {"do_sample": True, "temperature": float(temperature)}


def penalties(request: ChatRequest, defaults: GenerationConfig) -> list[LogitsProcessor]:
    """For one call of `generate`."""
    processors: list[LogitsProcessor] = []
    if request.logit_bias:
        processors.append(LogitBias(request.logit_bias))
    repetition_penalty = request.repetition_penalty or defaults.repetition_penalty or 1
    if repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(repetition_penalty)))
    if request.frequency_penalty or request.presence_penalty:
        processors.append(CountPenalty(request.frequency_penalty, request.presence_penalty))
    if request.min_tokens:
        processors.append(MinTokens(request.min_tokens, torch.as_tensor(defaults.eos_token_id or []).flatten().long()))
    return processors


class LogitBias(LogitsProcessor):
    def __init__(self, biases: dict[int, float]) -> None:
        self.biases = biases
        self.row: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.row is None:
            self.row = scores.new_zeros(scores.shape[1])
            self.row[list(self.biases)] = scores.new_tensor(list(self.biases.values()))
        return scores + self.row


class CountPenalty(LogitsProcessor):
    """OpenAI's two penalties, which count the tokens of the reply and not those of the prompt."""

    def __init__(self, frequency: float, presence: float) -> None:
        self.frequency = frequency
        self.presence = presence
        self.counts: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.counts is None:
            self.counts = torch.zeros_like(scores)
        else:
            self.counts.scatter_add_(1, input_ids[:, -1:], torch.ones_like(scores[:, :1]))
        return scores - self.frequency * self.counts - self.presence * self.counts.clamp(max=1)


class MinTokens(LogitsProcessor):
    """transformers' own runs ahead of the log-probabilities, which would show its mask."""

    def __init__(self, count: int, stop_ids: Tensor) -> None:
        self.remaining = count
        self.stop_ids = stop_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.remaining:
            return scores
        self.remaining -= 1
        self.stop_ids = self.stop_ids.to(scores.device)
        return scores.index_fill(1, self.stop_ids, -torch.inf)
