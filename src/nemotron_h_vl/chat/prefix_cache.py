"""Keep the cache of a conversation's history, so that a longer history costs only what it adds."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2


class History(NamedTuple):
    """Everything that a cache is computed from."""

    ids: Tensor  # (length,)
    media: Mapping[str, Tensor]  # the processor's outputs for images and videos
    pruning_rate: float

    def starts_with(self, prefix: "History") -> bool:
        if self.pruning_rate != prefix.pruning_rate or not _starts_with(self.ids, prefix.ids):
            return False
        return all(key in self.media and _starts_with(self.media[key], prefix.media[key]) for key in prefix.media)


class Snapshot(NamedTuple):
    cache: NemotronHCache
    history: History


class PrefixCache:
    """A recurrent state cannot be rolled back, so any change to the earlier history starts a new cache."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None

    def advance(self, model: NemotronH_Nano_VL_V2, history: History) -> tuple[NemotronHCache, int]:
        """A cache of `history`, which the caller must not change, and how many of its ids were cached already."""
        # Let go of it first: the cache changes in place, and an error would leave it half changed.
        snapshot = self._snapshot
        self._snapshot = None
        if snapshot is None or not history.starts_with(snapshot.history):
            nothing = History(history.ids[:0], {}, history.pruning_rate)
            snapshot = Snapshot(NemotronHCache(model.config), nothing)

        reused = len(snapshot.history.ids)
        if len(history.ids) > reused:
            new_ids = history.ids[None, reused:].to(model.device)
            new_media = {}
            for key, tensor in history.media.items():
                cached = len(snapshot.history.media.get(key, ()))
                new_media[key] = tensor[cached:]
            model(new_ids, **new_media, video_pruning_rate=history.pruning_rate, cache=snapshot.cache, logits_to_keep=1)
        self._snapshot = Snapshot(snapshot.cache, history)
        return snapshot.cache, reused


def _starts_with(tensor: Tensor, prefix: Tensor) -> bool:
    return torch.equal(tensor[: len(prefix)], prefix)
