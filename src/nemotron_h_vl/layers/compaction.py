"""Move masked positions to the end of their row, where no layer lets them matter."""

import torch
from torch import Tensor

from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.packing import number_samples
from nemotron_h_vl.layers.span import gather_positions


class Compaction:
    """Moves each row's unmasked positions to its front, a slice at a time, and results back to the caller's places."""

    def __init__(self, layout: BatchLayout) -> None:
        self.unmasked = layout.unmasked
        self.lengths = layout.unmasked_lengths()
        self.width = max(1, *self.lengths)
        if layout.unmasked is not None:
            self.order = torch.argsort(~layout.unmasked, dim=1, stable=True)
            self.sources = layout.unmasked.cumsum(dim=1) - 1

        self.samples = None
        if layout.samples is not None:  # renumbered, with the padding as part of each row's last sample
            samples = self.compact(layout.samples[..., None], 0, self.width)[..., 0]
            self.samples = number_samples(samples.cummax(dim=1).values.diff() != 0)

    def compact(self, x: Tensor, start: int, end: int) -> Tensor:
        """These columns of the compacted x (batch, length, size)."""
        if self.unmasked is None:
            return x[:, start:end]
        order = self.order[:, start:end]
        unmasked = self.unmasked.gather(1, order).to(x.device)
        # Zeroed, because even a masked NaN would spread through a matrix product.
        return gather_positions(x, order).where(unmasked[..., None], 0)

    def restore(self, x: Tensor, start: int, into: Tensor) -> None:
        """Write x, which begins at a column of the compacted rows, into the caller's last positions.

        A masked position repeats the last unmasked one, so column -1 is the end of every row, however it is padded.
        Positions ahead of a row's first unmasked one are left as they are.
        """
        if self.unmasked is None:
            first = start - (self.width - into.shape[1])
            into[:, max(first, 0) : max(first + x.shape[1], 0)] = x[:, max(-first, 0) :]
            return
        sources = self.sources[:, -into.shape[1] :].to(x.device) - start
        is_in_x = (sources >= 0) & (sources < x.shape[1])
        rows, columns = is_in_x.nonzero(as_tuple=True)
        into[rows, columns] = x[rows, sources[rows, columns]]
