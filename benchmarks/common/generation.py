"""Timings of `generate`."""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from benchmarks.common.inputs import FIRST_PLAIN_ID
from benchmarks.common.measure import clock

SETTLING_STEPS = 4  # the static step warms up, and a graph is captured, in these


class Stopwatch(BaseStreamer):
    """Notes the seconds from its creation to every token's arrival on the host. It makes the host wait no further."""

    def __init__(self, device: torch.device) -> None:
        self.start = clock(device)
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        value.tolist()  # as any streamer would
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        del self.times[0]  # the prompt

    def seconds_a_token(self, tokens: int) -> float:
        """The mean after the first token. Speculative decoding delivers several at once, so the caller counts them."""
        return (self.times[-1] - self.times[0]) / (tokens - 1)


def time_streamed_step(model: PreTrainedModel, steps: int, **inputs: Any) -> float:
    """The mean seconds of a step after the first few, with every token reaching the host as it is made."""
    stopwatch = Stopwatch(model.device)
    model.generate(**inputs, max_new_tokens=1 + SETTLING_STEPS + steps, eos_token_id=None, streamer=stopwatch)
    return (stopwatch.times[-1] - stopwatch.times[SETTLING_STEPS]) / steps


def time_copying(model: PreTrainedModel, tokens: int, **options: Any) -> float:
    """Seconds a token, after the first, for an answer that repeats the prompt with every twentieth token changed.

    Random weights copy nothing, so a logits processor makes the model choose those tokens. The work is the same.
    """
    prompt = torch.arange(FIRST_PLAIN_ID, FIRST_PLAIN_ID + tokens, device=model.device)
    answer = prompt.clone()
    answer[19::20] += tokens

    def follow_answer(ids: Tensor, scores: Tensor) -> Tensor:
        position = min(ids.shape[1] - tokens, tokens - 1)
        scores = scores.clone()
        scores[:, answer[position, None]] += 1e4
        return scores

    stopwatch = Stopwatch(model.device)
    processors = LogitsProcessorList([follow_answer])
    output = model.generate(
        prompt[None], max_new_tokens=tokens, logits_processor=processors, streamer=stopwatch, **options
    )
    if not torch.equal(output[0, tokens:], answer):
        raise RuntimeError("generate did not return the tokens that the logits processor chose.")
    return stopwatch.seconds_a_token(tokens)
