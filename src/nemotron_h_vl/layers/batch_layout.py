"""One description of a batch, built at the entry of `forward`. Nothing below the entry sees `attention_mask`."""

from dataclasses import dataclass, replace
from typing import Self, Unpack

import torch
from torch import Tensor

from nemotron_h_vl.layers.cache import DecoderCache
from nemotron_h_vl.layers.packing import PackingArguments, find_samples


@dataclass(frozen=True)
class BatchLayout:
    """Which of a call's new positions count, which sample each is in, and how much is cached ahead of them."""

    length: int  # new positions in each row, masked ones included
    cached_lengths: tuple[int, ...]  # each row's unmasked positions in the cache
    unmasked: Tensor | None = None  # (batch, length) booleans; None if every position counts
    samples: Tensor | None = None  # (batch, length), from 0 in each row; None unless rows are packed
    has_padding: bool = False  # whether the caller masked any position, new or cached
    prefix_length: int = 0  # of the new positions, those that the model put ahead of the caller's

    @classmethod
    def of(
        cls,
        inputs: Tensor | None,
        attention_mask: Tensor | None,
        cache: DecoderCache | None,
        **packing: Unpack[PackingArguments],
    ) -> Self:
        """`inputs` are the ids or the embeddings of the new positions. The mask covers the cached ones too."""
        if inputs is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        if inputs.ndim < 2:
            raise ValueError(f"The input has shape {tuple(inputs.shape)}, but needs a row for each prompt.")
        batch, length = inputs.shape[:2]
        if not batch or not length:
            raise ValueError(f"The input is empty: {batch} rows of {length} positions.")

        past = 0 if cache is None else cache.get_seq_length()
        unmasked = None
        has_padding = False
        if attention_mask is not None:
            _check_mask(attention_mask, batch, past, length)
            has_padding = not attention_mask.all()
            if has_padding and not attention_mask[:, past:].all():
                unmasked = attention_mask[:, past:].bool()

        return cls(
            length=length,
            cached_lengths=(0,) * batch if cache is None else tuple(cache.starts(batch)),
            unmasked=unmasked,
            samples=find_samples((batch, length), unmasked is not None, packing),
            has_padding=has_padding,
        )

    @property
    def batch(self) -> int:
        return len(self.cached_lengths)

    def mask(self, device: torch.device) -> Tensor:
        """`unmasked`, as a tensor even if every position counts."""
        if self.unmasked is None:
            return torch.ones(self.batch, self.length, dtype=torch.bool, device=device)
        return self.unmasked.to(device)

    def unmasked_lengths(self) -> list[int]:
        if self.unmasked is None:
            return [self.length] * self.batch
        lengths: list[int] = self.unmasked.sum(dim=1).tolist()
        return lengths

    def keeping(self, kept: Tensor | None) -> Self:
        """With the positions masked where `kept` (batch, length) is False. That is how pruning drops them."""
        if kept is None or kept.all():
            return self
        return replace(self, unmasked=self.mask(kept.device) & kept, has_padding=True)

    def every_nth_row(self, n: int) -> Self:
        return replace(
            self,
            cached_lengths=self.cached_lengths[::n],
            unmasked=None if self.unmasked is None else self.unmasked[::n],
            samples=None if self.samples is None else self.samples[::n],
        )

    def after_prefix(self, prefix_mask: Tensor) -> Self:
        """With more positions ahead of these, which count where `prefix_mask` (batch, prefix length) is True."""
        unmasked = torch.cat([prefix_mask, self.mask(prefix_mask.device)], dim=1)
        return replace(
            self,
            length=unmasked.shape[1],
            unmasked=None if unmasked.all() else unmasked,
            prefix_length=prefix_mask.shape[1],
        )


def _check_mask(attention_mask: Tensor, batch: int, past: int, length: int) -> None:
    if attention_mask.shape != (batch, past + length):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but it must be ({batch}, {past + length}): "
            f"one column for each of the {past} cached and {length} new positions."
        )
