"""Timings of `generate` that the CPU and GPU benchmarks share."""

from typing import Any, NamedTuple

import torch
from full_width import Stopwatch
from torch import Tensor
from transformers import LogitsProcessorList

FIRST_PLAIN_ID, LAST_PLAIN_ID = 1000, 8000
SETTLING_STEPS = 4  # a static cache warms up and captures its graph in these


class Timing(NamedTuple):
    first_token: float
    step: float  # the mean, after the first few
    start_up: float  # what those few took beyond that


def random_ids(batch: int, length: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(FIRST_PLAIN_ID, LAST_PLAIN_ID, (batch, length), generator=generator).to(device)


def time_generate(model: Any, steps: int, **inputs: Any) -> Timing:
    """With a streamer, so every token reaches the host as it is made."""
    stopwatch = Stopwatch(model.device)
    model.generate(**inputs, max_new_tokens=1 + SETTLING_STEPS + steps, eos_token_id=None, streamer=stopwatch)
    first, settled, last = stopwatch.times[0], stopwatch.times[SETTLING_STEPS], stopwatch.times[-1]
    step = (last - settled) / steps
    return Timing(first, step, settled - first - SETTLING_STEPS * step)


def time_copying(model: Any, tokens: int, **options: Any) -> float:
    """Seconds a token, after the first, for an answer that repeats the prompt with every twentieth token changed.

    Random weights copy nothing, so a logits processor makes the model choose those tokens. The work is the same.
    """
    prompt = torch.arange(FIRST_PLAIN_ID, FIRST_PLAIN_ID + tokens, device=model.device)
    answer = prompt.clone()
    answer[19::20] += tokens

    def follow(ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        scores[:, answer[min(ids.shape[1] - tokens, tokens - 1), None]] += 1e4
        return scores

    stopwatch = Stopwatch(model.device)
    options |= {"logits_processor": LogitsProcessorList([follow]), "streamer": stopwatch}
    assert torch.equal(model.generate(prompt[None], max_new_tokens=tokens, **options)[0, tokens:], answer)
    return (stopwatch.times[-1] - stopwatch.times[0]) / (tokens - 1)
