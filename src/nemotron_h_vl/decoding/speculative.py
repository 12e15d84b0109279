"""Speculative decoding within `generate`'s ordinary loop: guess a few tokens ahead, and check them in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from nemotron_h_vl.decoding.draft_stats import DraftStats
from nemotron_h_vl.decoding.rollback import RollbackCache, run_reversibly
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.layers.stack import run_eagerly

# From the decoder's output (1, 1, size) and the token (1, 1) that was chosen from it, guesses (1, any) at the next.
Guess = Callable[[Tensor, Tensor], Tensor]
Forward = Callable[..., CausalLMOutputWithPast]


class Speculation:
    """Runs each token together with guesses at the next, and has the next steps' results ready while they are right.

    `generate` sees ordinary steps. So its logits processors, stopping criteria and streamer see each token once, and
    a draft token counts only if it is the one that they then choose.
    """

    output: CausalLMOutputWithPast  # of the latest call

    def __init__(self, guess: Guess, most_drafts: int = 1, on_token: Callable[[int], None] | None = None) -> None:
        """`on_token` is told each token that `generate` chooses, ahead of any guess at what follows it."""
        self.guess = guess
        self.on_token = on_token
        self.width = 1 + most_drafts  # the most positions in a call of the model
        self.has_fixed_width = False  # as a static step needs
        self.stats = DraftStats()
        # Of the latest call: its draft tokens, how many of them were right so far, and its positions not yet used.
        self.drafts = torch.empty(0)
        self.accepted = 0
        self.unused = 0

    def step(self, forward: Forward, inputs: dict[str, Any]) -> CausalLMOutputWithPast:
        """What `forward(**inputs)` would return."""
        cache: RollbackCache = inputs[CACHE_NAME]
        if cache.last_output is None:  # the prompt
            return forward(**inputs)
        token = inputs["input_ids"]
        if self.on_token is not None:
            self.on_token(int(token))
        if self._check_draft(token):
            return _at_position(self.output, self.accepted)

        self.finish(cache)
        drafts = self.guess(cache.last_output, token).to(token.device)
        ids = torch.cat([token, drafts], dim=1)
        if self.has_fixed_width and ids.shape[1] < self.width:
            ids = F.pad(ids, (0, self.width - ids.shape[1]))  # what follows a position does not change its result
        for_drafts = {
            "input_ids": ids,
            "logits_to_keep": ids.shape[1],
            "_runner": partial(run_reversibly, run=inputs.get("_runner", run_eagerly)),
        }
        self.output = forward(**inputs | for_drafts)
        self.stats.steps += 1
        self.drafts = drafts[0]
        self.accepted = 0
        self.unused = ids.shape[1] - 1
        return _at_position(self.output, 0)

    def finish(self, cache: RollbackCache) -> None:
        """Take the positions that were not used out of the cache."""
        cache.crop(-self.unused)
        self.unused = 0

    def _check_draft(self, token: Tensor) -> bool:
        unchecked = len(self.drafts) - self.accepted
        if not unchecked:
            return False
        if not torch.equal(token[0, 0], self.drafts[self.accepted]):
            self.stats.drafted += unchecked
            return False
        self.stats.drafted += 1
        self.stats.accepted += 1
        self.accepted += 1
        self.unused -= 1
        return True


def _at_position(output: CausalLMOutputWithPast, position: int) -> CausalLMOutputWithPast:
    fields: dict[str, Any] = dict(output)
    fields["logits"] = fields["logits"][:, position, None]
    if "hidden_states" in fields:
        fields["hidden_states"] = tuple(states[:, position, None] for states in fields["hidden_states"])
    return CausalLMOutputWithPast(**fields)
