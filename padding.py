"""Masked positions do not exist: they are moved to the end of their row, where no layer lets them matter."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def gather_positions(x: Tensor, positions: Tensor) -> Tensor:
    """x (batch, length, ...) at each row's own positions (batch, count)."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.to(x.device)]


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
    """Moves each row's live positions to its front, and results back to the caller's positions."""

    def __init__(self, live: Tensor | None, batch: int, length: int) -> None:
        self.live = live
        self.lengths: list[int] = [length] * batch if live is None else live.sum(dim=1).tolist()

    def compact(self, x: Tensor) -> Tensor:
        if self.live is None:
            return x
        order = torch.argsort(~self.live, dim=1, stable=True)[:, : max(1, *self.lengths)]
        # Zeroed, because even a masked NaN would spread through a matrix product.
        return gather_positions(x.where(self.live.to(x.device)[..., None], 0), order)

    def restore(self, x: Tensor, before: Tensor | None = None) -> Tensor:
        """A masked position repeats the last live one, so column -1 is the end of every row, however it is padded.

        Ahead of a row's first live position stands `before` (batch, 1, size), or zero.
        """
        if self.live is None:
            return x
        before = torch.zeros_like(x[:, :1]) if before is None else before
        return gather_positions(torch.cat([before, x], dim=1), self.live.cumsum(dim=1))


class Span:
    """The positions that the layers see in one call: row i has `lengths[i]` live ones, which follow `starts[i]`."""

    def __init__(self, starts: Sequence[int], lengths: Sequence[int], width: int, device: torch.device) -> None:
        self.starts, self.width = starts, width
        self.end = max(starts) + width
        # None when all rows are alike. That case needs no index and no mask.
        self.row_starts = torch.tensor(starts, device=device)[:, None] if len(set(starts)) > 1 else None
        self.row_lengths = torch.tensor(lengths, device=device)[:, None] if min(lengths) < width else None
        self.is_step = width == 1 and self.row_lengths is None
        self.attention_weights: list[Tensor] | None = None  # a list asks the attention layers for theirs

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
