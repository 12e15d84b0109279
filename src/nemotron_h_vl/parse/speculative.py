"""Decode with Parse's multi-token prediction head: draft one token, and check it in the next step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemotron_h_vl.layers.head import apply_head
from nemotron_h_vl.parse.decoder import ParseCache


@dataclass
class DraftStats:
    drafted: int = 0  # and then checked
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0


class Drafter:
    """Runs each token together with a guess at the next, and has the next step's result ready if the guess was right.

    `generate` sees ordinary steps. So its logits processors, stopping criteria and streamer see each token once, and
    a draft counts only if it is the token that they then choose.
    """

    def __init__(self, is_required: bool) -> None:
        self.is_required, self.stats = is_required, DraftStats()
        self.hidden: Tensor | None = None  # the state that chose the latest token
        self.draft: Tensor | None = None
        self.ready: list[Tensor] = []

    def step(self, model: Any, token: Any, embeds: Tensor, cache: ParseCache, every_layer: bool) -> list[Tensor]:
        """For one token (1, 1) and its embedding: the decoder's states, and then the logits."""
        if self._was_guessed(token):
            cache.end_call(1, [1])  # its keys and values are still in place
            return self.ready
        guess = model.decoder.look_ahead(self.hidden, embeds)
        self.draft = apply_head(model.lm_head, guess).argmax(dim=-1).to(token.device)
        pair = torch.cat([embeds, model.get_input_embeddings()(self.draft)], dim=1)
        states = model.decoder(pair, None, 2, cache, every_layer)
        cache.end_call(-1, [-1])
        outputs = [*states, apply_head(model.lm_head, states[-1])]
        self.ready = [output[:, 1:] for output in outputs]
        return [output[:, :1] for output in outputs]

    def _was_guessed(self, token: Tensor) -> bool:
        draft, self.draft = self.draft, None
        if draft is None:
            return False
        is_right = torch.equal(token, draft)
        self.stats.drafted += 1
        self.stats.accepted += is_right
        return is_right
