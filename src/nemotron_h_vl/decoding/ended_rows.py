"""Leave a cache fit to continue the sequences that `generate` returned.

A loop calls its stopping criteria after every step, so wrapping them is how these classes watch it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from nemotron_h_vl.decoding.rollback import RollbackCache, Snapshot


class PaddingRollback(StoppingCriteriaList):
    """`generate` feeds padding to a row that has ended. This takes it out of the cache again."""

    def __init__(self, criteria: StoppingCriteriaList, cache: RollbackCache) -> None:
        super().__init__(criteria)
        self.cache = cache
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.ended: set[int] = set()
        self.snapshots: dict[int, Snapshot] = {}

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        # A row that ended in the step before has just been fed its last token.
        for row in self.ended - self.snapshots.keys():
            self.snapshots[row] = self.cache.snapshot(row)
        self.latest_tokens = input_ids[:, -1]
        is_done = super().__call__(input_ids, scores, **kwargs)
        if self.pads:
            self.ended.update(row for row, has_ended in enumerate(is_done.tolist()) if has_ended)
        return is_done

    def finish(self) -> None:
        if not self.snapshots:
            return
        padding = torch.full_like(self.latest_tokens, -1)
        for row, snapshot in self.snapshots.items():
            self.cache.roll_back(row, snapshot)
            padding[row] = self.latest_tokens[row]
        self.cache.trailing_padding = padding


class BeamRollback(StoppingCriteriaList):
    """The beams in the cache at the end are not the sequences that were returned, so it goes back to the prompt."""

    def __init__(self, criteria: StoppingCriteriaList, cache: RollbackCache, settings: GenerationConfig) -> None:
        super().__init__(criteria)
        self.cache = cache
        self.beams = settings.num_beams or 1
        self.returned = settings.num_return_sequences or 1
        self.snapshots: dict[int, Snapshot] = {}

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        if not self.snapshots:
            self.prompt_length = self.cache.positions_seen
            first_beams = range(0, self.cache.batch_size, self.beams)
            self.snapshots = {row: self.cache.snapshot(row) for row in first_beams}
        return super().__call__(input_ids, scores, **kwargs)

    def finish(self) -> None:
        for row, snapshot in self.snapshots.items():
            self.cache.roll_back(row, snapshot)
        self.cache.positions_seen = self.prompt_length
        self.cache.batch_select_indices(torch.tensor(list(self.snapshots)).repeat_interleave(self.returned))
