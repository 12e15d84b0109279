"""Media in a prompt: which embedding of which tile, frame or clip belongs at each placeholder token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemotron_h_vl.layers.pruning import measure_change, select_tokens

# The ascending indices of some items -> their embeddings (tokens, hidden size), one item after another.
Encode = Callable[[Tensor], Tensor]
MASKED_ID = -1


@dataclass(frozen=True)
class Modality:
    """One kind of media in a call. Its items fill its placeholder tokens in order, row after row."""

    name: str  # for messages, such as "image"
    source: str  # and "tiles in pixel_values"
    token_id: int
    lengths: Sequence[int]  # the tokens of each item
    encode: Encode
    items_per_call: int  # bounds the encoder's memory


class Placeholders:
    """The positions that one modality fills.

    `ids` (batch, length) have `MASKED_ID` at masked positions. A cache already holds their first `covered` columns,
    and the modality's items may be those of all columns, or of the new ones.
    """

    def __init__(self, modality: Modality, ids: Tensor, covered: int) -> None:
        self.modality = modality
        is_placeholder = ids == modality.token_id
        self.new = is_placeholder[:, covered:]
        self.lengths = torch.tensor(modality.lengths, dtype=torch.long)

        given = sum(modality.lengths)
        self.filled = is_placeholder if is_placeholder.sum() == given else self.new
        if self.filled.sum() != given:
            past_cache = f" ({int(self.new.sum())} of them past the cache)" if covered else ""
            raise ValueError(
                f"input_ids has {int(is_placeholder.sum())} {modality.name} tokens{past_cache}, but the "
                f"{len(modality.lengths)} {modality.source} fill {given}. Pass the ids and the pixels from one call "
                "of the processor."
            )

        # For each new placeholder: its row and column, its index among the tokens of all items, and its item.
        self.places = self.new.nonzero().cpu()
        numbers = self.filled.flatten().cumsum(0).view_as(self.filled) - 1
        self.tokens = numbers[:, -self.new.shape[1] :][self.new].cpu()
        self.ends = self.lengths.cumsum(0)
        self.items = torch.searchsorted(self.ends, self.tokens, right=True)

    def __len__(self) -> int:
        return len(self.tokens)

    def fill(self, embeds: Tensor) -> None:
        """Write into embeds (batch, new positions, size). The encoder sees only the items that they need."""
        if len(self):
            for items in self.items.unique().split(self.modality.items_per_call):
                self._fill_from(embeds, items)

    def fill_and_prune(self, embeds: Tensor, frame_counts: Sequence[int], rate: float) -> Tensor:
        """`fill` for the frames of videos, each of which has its own budget. Returns which new positions are kept."""
        kept = []
        for frames in torch.arange(len(self.lengths)).split(list(frame_counts)):
            if torch.isin(self.items, frames).any():
                change = self._fill_video(embeds, frames)
                kept.append(select_tokens(change, rate).flatten().cpu())
            else:  # it is all in the cache
                kept.append(torch.ones(int(self.lengths[frames].sum()), dtype=torch.bool))
        kept_here = torch.cat(kept)[self.tokens].to(self.new.device)
        return (~self.new).masked_scatter(self.new, kept_here)

    def _fill_video(self, embeds: Tensor, frames: Tensor) -> Tensor:
        """Returns each token's change (frames, tokens). The frames of one video have the same length."""
        changes = []
        previous = None
        for group in frames.split(self.modality.items_per_call):
            features = self._fill_from(embeds, group).unflatten(0, (len(group), -1))
            changes.append(measure_change(features, previous))
            previous = features[-1].clone()
            del features  # or they would stay through the next group
        return torch.cat(changes)

    def _fill_from(self, embeds: Tensor, items: Tensor) -> Tensor:
        """Encode these items, write the placeholders that come from them, and return their embeddings."""
        is_own = torch.isin(self.items, items)
        # How much earlier an item's tokens stand among these items than among all.
        shifts = self.ends[items] - self.lengths[items].cumsum(0)
        sources = self.tokens[is_own] - shifts[torch.searchsorted(items, self.items[is_own])]
        # Sent ahead of the encoder: a copy from the host waits for the device's work.
        rows, columns, sources = torch.stack([*self.places[is_own].T, sources]).to(embeds.device)
        features = self.modality.encode(items)
        embeds[rows, columns] = features.to(embeds)[sources]
        return features
