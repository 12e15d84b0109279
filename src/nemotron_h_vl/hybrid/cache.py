"""What the hybrid stack remembers between calls: recurrent states, keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from nemotron_h_vl.decoding.static_step import StaticSteps
from nemotron_h_vl.layers.cache import LiveCache, Redo, given_cache

RECURRENT = ("history", "state")


class Bookmark(NamedTuple):
    """What it takes to put one row back. Keys and values need no copy: later ones only follow them."""

    live_length: int
    tensors: list[Tensor]


@dataclass
class Call:
    """What it takes to go back to any position of one call, in a batch of one row."""

    before: Bookmark
    redos: list[Redo] = field(default_factory=list)
    outputs: Sequence[Tensor] = ()  # the stack's, one for each position
    masked: int = 0  # positions, all at its start


class NemotronHCache(LiveCache):
    """The cache of `forward` and `generate`. Masked positions are counted, but not stored."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(len(config.get_text_config().hybrid_override_pattern))

    def reset(self) -> None:
        super().reset()
        # The stack's output (batch, 1, size) at each row's last live position, for a later call that adds none.
        self.last_output: Tensor | None = None
        # For a row that `generate` ended early, the padding token that it wrote at the next position; otherwise -1.
        self.next_padding: Tensor | None = None
        # These two are set only while `generate` runs. The journal holds the calls that `crop` can take back.
        self.static_steps: StaticSteps | None = None
        self.journal: list[Call] | None = None

    def begin_call(self) -> None:
        if self.journal is not None:
            self.journal.append(call := Call(self.bookmark(0)))
            for layer in self.layers:
                layer.redos = call.redos

    def end_call(self, output: Tensor, length: int, lengths: Sequence[int]) -> None:
        """Record a call on `length` positions, `lengths[i]` of them live in row i, whose last ones gave `output`."""
        if self.journal:
            self.journal[-1].outputs, self.journal[-1].masked = output.split(1, dim=1), length - lengths[0]
            for layer in self.layers:
                layer.redos = None
        self.positions_seen += length
        self.live_lengths = [start + live for start, live in zip(self.starts(len(output)), lengths, strict=True)]
        self.last_output, self.next_padding = output[:, -1:].clone(), None

    def bookmark(self, row: int) -> Bookmark:
        return Bookmark(
            self.live_lengths[row] if self.live_lengths else 0, [tensor[row].clone() for tensor in self._overwritten()]
        )

    def rewind(self, row: int, bookmark: Bookmark) -> None:
        """The positions that the row has seen since the bookmark become masked ones."""
        self.live_lengths[row] = bookmark.live_length
        # The bookmark of an empty cache has no tensors.
        for tensor, saved in zip_longest(self._overwritten(), bookmark.tensors):
            tensor[row] = 0 if saved is None else saved

    def _overwritten(self) -> list[Tensor]:
        """The tensors whose earlier values a call destroys."""
        states = [layer.tensors.get(name) for layer in self.layers for name in RECURRENT]
        return [tensor for tensor in (*states, self.last_output) if tensor is not None]

    def _select_rows(self, rows: Tensor, in_place: bool = False) -> None:
        super()._select_rows(rows, in_place=self.static_steps is not None)
        self.last_output, self.next_padding = (
            None if each is None else each[rows.to(each.device)] for each in (self.last_output, self.next_padding)
        )

    def crop(self, tokens_to_remove: int) -> None:
        """Take back rejected drafts. transformers gives their number with a minus sign."""
        count, calls = -int(tokens_to_remove), self.journal or []
        if not 0 <= count <= sum(len(call.outputs) for call in calls):
            raise NotImplementedError("A recurrent state cannot be rewound. Keep a copy.deepcopy of the cache instead.")
        self.positions_seen -= count
        while count > 0:
            call = calls.pop()
            self.rewind(0, call.before)
            kept, count = len(call.outputs) - count, count - len(call.outputs)
            if kept > call.masked:
                for redo in call.redos:
                    redo(kept - call.masked)
                self.live_lengths[0] += kept - call.masked
                self.last_output = call.outputs[kept - 1].clone()
        calls.clear()

    @property
    def is_croppable(self) -> bool:
        return self.journal is not None


def given_hybrid_cache(past_key_values: Any, cache: Any) -> NemotronHCache | None:
    given: NemotronHCache | None = given_cache(past_key_values, cache, NemotronHCache.__name__)
    return given
