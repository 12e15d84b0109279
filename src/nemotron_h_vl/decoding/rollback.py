"""Take positions back out of a cache. Keys and values need a shorter length, and recurrent states a snapshot."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from nemotron_h_vl.layers.cache import DecoderCache
from nemotron_h_vl.layers.span import Replay
from nemotron_h_vl.layers.stack import Runner, StackCall, run_eagerly


class Snapshot(NamedTuple):
    """What it takes to put one row back."""

    length: int
    tensors: list[Tensor]


class PastCall(NamedTuple):
    """What it takes to go back to any position of one call, in a batch of one row."""

    before: Snapshot
    replays: Sequence[Replay]
    outputs: Sequence[Tensor]  # the decoder's, one for each position
    masked: int  # positions, all at its start


class RollbackCache(DecoderCache):
    """Also remembers what it takes to go back. `forward` reads none of that."""

    def reset(self) -> None:
        super().reset()
        self.past_calls: list[PastCall] = []  # those that `run_reversibly` has made since the last `crop`
        # For a row that ended early, the padding token that follows its cached positions; otherwise -1.
        self.trailing_padding: Tensor | None = None

    def advance(self, positions: int, stored: Sequence[int], results: Sequence[Tensor]) -> None:
        super().advance(positions, stored, results)
        self.trailing_padding = None

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        if self.trailing_padding is not None:
            self.trailing_padding = self.trailing_padding[torch.as_tensor(indices).to(self.trailing_padding.device)]

    def snapshot(self, row: int) -> Snapshot:
        length = self.lengths[row] if self.lengths else 0
        return Snapshot(length, [tensor[row].clone() for tensor in self._overwritten_tensors()])

    def roll_back(self, row: int, snapshot: Snapshot) -> None:
        """The positions that the row has seen since the snapshot become masked ones."""
        self.lengths[row] = snapshot.length
        self.last_layer_inputs = []
        # The snapshot of an empty cache has no tensors.
        for tensor, saved in zip_longest(self._overwritten_tensors(), snapshot.tensors):
            tensor[row] = 0 if saved is None else saved

    def _overwritten_tensors(self) -> list[Tensor]:
        """Those whose earlier values a call destroys."""
        tensors = [tensor for layer in self.layers for tensor in layer.recurrent_tensors()]
        if self.last_output is not None:
            tensors.append(self.last_output)
        return tensors

    def crop(self, tokens_to_remove: int) -> None:
        """Take back rejected draft tokens. transformers gives their number with a minus sign."""
        count = -int(tokens_to_remove)
        if not 0 <= count <= sum(len(call.outputs) for call in self.past_calls):
            raise NotImplementedError("A recurrent state cannot be rewound. Keep a copy.deepcopy of the cache instead.")
        self.positions_seen -= count
        while count > 0:
            call = self.past_calls.pop()
            self._go_back_into(call, kept=len(call.outputs) - count)
            count -= len(call.outputs)
        self.past_calls.clear()

    def _go_back_into(self, call: PastCall, kept: int) -> None:
        """Back to before the call, and then forward again through its first `kept` positions."""
        self.roll_back(0, call.before)
        stored = kept - call.masked
        if stored > 0:
            for replay in call.replays:
                replay(stored)
            self.lengths[0] += stored
            self.last_output = call.outputs[kept - 1].clone()

    @property
    def is_croppable(self) -> bool:
        return bool(self.past_calls)


def run_reversibly(call: StackCall, run: Runner = run_eagerly) -> list[Tensor]:
    """A runner for one row, whose positions `crop` can then take back. It holds every recurrent layer's inputs."""
    cache = cast(RollbackCache, call.cache)
    before = cache.snapshot(0)
    replays: list[Replay] = []
    results = run(replace(call, keep=call.layout.length, replays=replays))
    masked = call.layout.length - (cache.lengths[0] - before.length)
    cache.past_calls.append(PastCall(before, replays, results[-1].split(1, dim=1), masked))
    return [result[:, -call.keep :] for result in results]
