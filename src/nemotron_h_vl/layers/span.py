"""The positions that the layers see in one call. Any padding stands at the end of a row."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Constants = TypeVar("Constants", bound=tuple[Any, ...])
Replay = Callable[[int], None]  # takes a recurrent layer through the first so many positions of a call again


def gather_positions(x: Tensor, positions: Tensor) -> Tensor:
    """x (batch, length, ...) at each row's own positions (batch, count)."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, positions.to(x.device)]


class Span:
    """Row i has `lengths[i]` unmasked positions, which follow `starts[i]` cached ones, and padding up to `width`."""

    def __init__(
        self,
        starts: Sequence[int],
        lengths: Sequence[int],
        width: int,
        device: torch.device,
        samples: Tensor | None = None,
    ) -> None:
        self.starts = starts
        self.width = width
        self.end = max(starts) + width

        # (batch, 1), or None when all rows are alike. That case needs no index and no mask.
        self.row_starts: Tensor | None = None
        self.row_lengths: Tensor | None = None
        if len(set(starts)) > 1:
            self.row_starts = torch.tensor(starts, device=device)[:, None]
        if min(lengths) < width:
            self.row_lengths = torch.tensor(lengths, device=device)[:, None]

        # For packed rows: each position's sample (batch, width), and the sizes of each row's samples.
        self.samples = samples
        self.sample_sizes = [] if samples is None else [row.bincount().tolist() for row in samples.cpu()]

        self.is_captured = False  # in a CUDA graph, where no value can reach the host and no hook is in place

        # Where these are lists, each attention layer adds its weights, and each recurrent layer its replay.
        self.attentions: list[Tensor] | None = None
        self.replays: list[Replay] | None = None

    @property
    def is_step(self) -> bool:
        """Whether every row has exactly one new position."""
        return self.width == 1 and self.row_lengths is None

    @property
    def is_static(self) -> bool:
        """Whether the rows' starts are known only on the device."""
        return False

    def constants(self, key: Hashable, make: Callable[[], Constants]) -> Constants:
        """Values that do not depend on the input. A span that serves many steps makes them once."""
        return make()

    def positions(self, device: torch.device) -> Tensor:
        """Each new position's index in the cache (batch, width), for rows that start at different ones."""
        assert self.row_starts is not None
        starts = self.row_starts.to(device)
        if self.width == 1:
            return starts
        return starts + torch.arange(self.width, device=device)

    def key_lengths(self, heads: int, device: torch.device) -> Tensor:
        """For such rows, each one's length with the new positions, once for each head: (batch x heads) as int32."""
        assert self.row_starts is not None
        ends = self.row_starts.to(device, torch.int32).expand(-1, heads) + self.width
        return ends.flatten()

    def zero_padding(self, x: Tensor) -> Tensor:
        """x is (batch, width, size)."""
        if self.row_lengths is None:
            return x
        unmasked = torch.arange(self.width, device=x.device) < self.row_lengths.to(x.device)
        return x.where(unmasked[..., None], 0)

    def advance_window(self, window: Tensor, x: Tensor) -> Tensor:
        """A window (batch, count, size) of the latest unmasked positions, after x (batch, width, size) has gone by."""
        count = window.shape[1]
        if self.row_lengths is None:
            return torch.cat([window, x[:, -count:]], dim=1)[:, -count:].contiguous()
        positions = self.row_lengths + torch.arange(count, device=self.row_lengths.device)
        return gather_positions(torch.cat([window, x], dim=1), positions)
