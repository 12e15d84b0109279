"""Speculative decoding with a model's own draft head: guess one token ahead, and check the guess in the next step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from nemotron_h_vl.decoding.rollback import RollbackCache, run_reversibly
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.layers.stack import run_eagerly

# From the decoder's output (1, 1, size) and the token (1, 1) that was chosen from it, a guess at the next token.
Guess = Callable[[Tensor, Tensor], Tensor]
Forward = Callable[..., CausalLMOutputWithPast]


@dataclass
class DraftStats:
    drafted: int = 0  # and then checked
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0


class Speculation:
    """Runs each token together with a guess at the next, and has the next step's result ready if the guess was right.

    `generate` sees ordinary steps. So its logits processors, stopping criteria and streamer see each token once, and
    a draft token counts only if it is the one that they then choose.
    """

    width = 2  # positions in each call of the model
    output: CausalLMOutputWithPast  # of the latest call

    def __init__(self, guess: Guess) -> None:
        self.guess = guess
        self.stats = DraftStats()
        self.draft: Tensor | None = None  # it is in the cache, and not yet checked

    def step(self, forward: Forward, inputs: dict[str, Any]) -> CausalLMOutputWithPast:
        """What `forward(**inputs)` would return."""
        cache: RollbackCache = inputs[CACHE_NAME]
        if cache.last_output is None:  # the prompt
            return forward(**inputs)
        token = inputs["input_ids"]
        if self._check_draft(token, cache):
            return _at_position(self.output, 1)

        draft = self.guess(cache.last_output, token).to(token.device)
        for_pair = {
            "input_ids": torch.cat([token, draft], dim=1),
            "logits_to_keep": self.width,
            "_runner": partial(run_reversibly, run=inputs.get("_runner", run_eagerly)),
        }
        self.output = forward(**inputs | for_pair)
        self.draft = draft
        return _at_position(self.output, 0)

    def finish(self, cache: RollbackCache) -> None:
        if self.draft is not None:
            cache.crop(-1)

    def _check_draft(self, token: Tensor, cache: RollbackCache) -> bool:
        if self.draft is None:
            return False
        is_right = torch.equal(token, self.draft)
        self.draft = None
        self.stats.drafted += 1
        self.stats.accepted += is_right
        cache.crop(0 if is_right else -1)
        return is_right


def _at_position(output: CausalLMOutputWithPast, position: int) -> CausalLMOutputWithPast:
    fields: dict[str, Any] = dict(output)
    fields["logits"] = fields["logits"][:, position, None]
    if "hidden_states" in fields:
        fields["hidden_states"] = tuple(states[:, position, None] for states in fields["hidden_states"])
    return CausalLMOutputWithPast(**fields)
