"""Masked positions do not exist: they are moved to the end of their row, where no layer lets them matter."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")


def gather_positions(x: Tensor, positions: Tensor) -> Tensor:
    """x (batch, length, ...) at each row's own positions (batch, count)."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.to(x.device)]


def number_samples(restarts: Tensor) -> Tensor:
    """Whether a sample begins at each position but the first (batch, length - 1) -> int32, as the kernels take it."""
    return F.pad(restarts, (1, 0)).cumsum(dim=1, dtype=torch.int32)


def live_positions(attention_mask: Tensor | None, batch: int, past: int, length: int) -> Tensor | None:
    """The part of a mask that covers the new positions, as booleans; None if all of them are live."""
    if attention_mask is None:
        return None
    if attention_mask.shape != (batch, past + length):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but it must be ({batch}, {past + length}): "
            f"one column for each of the {past} cached and {length} new positions."
        )
    live = attention_mask[:, past:].bool()
    return None if live.all() else live


def narrow_mask(attention_mask: Tensor | None, live: Tensor | None, past: int) -> Tensor | None:
    """The mask, with zeros also where `live`, which covers the positions after `past`, has them."""
    if live is None:
        return attention_mask
    live = F.pad(live, (past, 0), value=True)
    return live if attention_mask is None else attention_mask * live.to(attention_mask.device)


class Compaction:
    """Moves each row's live positions to its front, a slice at a time, and results back to the caller's positions."""

    def __init__(self, live: Tensor | None, batch: int, length: int, samples: Tensor | None = None) -> None:
        self.live, self.samples = live, samples
        self.lengths: list[int] = [length] * batch if live is None else live.sum(dim=1).tolist()
        self.width = max(1, *self.lengths)
        if live is not None:
            self.order = torch.argsort(~live, dim=1, stable=True)
            self.sources = live.cumsum(dim=1) - 1
        if samples is not None:  # renumbered, with the padding as part of each row's last sample
            compacted = self.compact(samples[..., None], 0, self.width)[..., 0]
            self.samples = number_samples(compacted.cummax(dim=1).values.diff() != 0)

    def compact(self, x: Tensor, start: int, end: int) -> Tensor:
        """These columns of the compacted x (batch, length, size)."""
        if self.live is None:
            return x[:, start:end]
        order = self.order[:, start:end]
        # Zeroed, because even a masked NaN would spread through a matrix product.
        return gather_positions(x, order).where(self.live.gather(1, order).to(x.device)[..., None], 0)

    def restore(self, x: Tensor, start: int, into: Tensor) -> None:
        """Write x, which begins at a column of the compacted rows, into the caller's last positions.

        A masked position repeats the last live one, so column -1 is the end of every row, however it is padded.
        Positions ahead of a row's first live one are left as they are.
        """
        if self.live is None:
            first = start - (self.width - into.shape[1])
            into[:, max(first, 0) : max(first + x.shape[1], 0)] = x[:, max(-first, 0) :]
            return
        sources = self.sources[:, -into.shape[1] :].to(x.device) - start
        rows, columns = ((sources >= 0) & (sources < x.shape[1])).nonzero(as_tuple=True)
        into[rows, columns] = x[rows, sources[rows, columns]]


class Span:
    """The positions that the layers see in one call: row i has `lengths[i]` live ones, which follow `starts[i]`."""

    def __init__(
        self,
        starts: Sequence[int],
        lengths: Sequence[int],
        width: int,
        device: torch.device,
        samples: Tensor | None = None,
    ) -> None:
        self.starts, self.width = starts, width
        self.end = max(starts) + width
        # None when all rows are alike. That case needs no index and no mask.
        self.row_starts = torch.tensor(starts, device=device)[:, None] if len(set(starts)) > 1 else None
        self.row_lengths = torch.tensor(lengths, device=device)[:, None] if min(lengths) < width else None
        self.is_step = width == 1 and self.row_lengths is None
        self.attention_weights: list[Tensor] | None = None  # a list asks the attention layers for theirs
        # For packed rows: each position's sample (batch, width), and the sizes of each row's samples.
        self.samples = samples
        self.sample_sizes = [] if samples is None else [row.bincount().tolist() for row in samples.cpu()]
        self._constants: dict[Hashable, Any] | None = None

    @classmethod
    def fixed(cls, starts: Sequence[int], steps: int, device: torch.device) -> Self:
        """One span for many steps. They differ only in the values of `row_starts`, which `move_to` sets."""
        span = cls(starts, [1] * len(starts), 1, device)
        span.end, span.row_starts = max(starts) + steps, torch.tensor(starts, device=device)[:, None]
        span._constants = {}
        return span

    def move_to(self, starts: Sequence[int]) -> None:
        assert self.row_starts is not None
        self.row_starts.copy_(torch.tensor(starts)[:, None], non_blocking=True)

    def constant(self, key: Hashable, make: Callable[[], T]) -> T:
        """A value that is the same in all the steps of a fixed span, made in the first."""
        if self._constants is None:
            return make()
        if key not in self._constants:
            self._constants[key] = make()
        value: T = self._constants[key]
        return value

    def zero_padding(self, x: Tensor) -> Tensor:
        """x is (batch, width, size)."""
        if self.row_lengths is None:
            return x
        live = torch.arange(self.width, device=x.device) < self.row_lengths.to(x.device)
        return x.where(live[..., None], 0)

    def advance_window(self, window: Tensor, x: Tensor) -> Tensor:
        """A window (batch, count, size) of the latest live positions, after x (batch, width, size) has gone by."""
        count = window.shape[1]
        if self.row_lengths is None:
            return torch.cat([window, x[:, -count:]], dim=1)[:, -count:].contiguous()
        positions = self.row_lengths + torch.arange(count, device=self.row_lengths.device)
        return gather_positions(torch.cat([window, x], dim=1), positions)
