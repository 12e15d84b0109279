"""Keep the cache of a conversation's history, so that a longer history costs only what it adds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemotron_h_vl.chat.model_state import model_state
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.media.tiled import Tiled
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.reading import MediaReader


class History(NamedTuple):
    """Everything that a cache is computed from, apart from the model."""

    ids: Tensor  # (length,)
    shown: Sequence[Tiled]  # the media, in the order of their placeholders
    reader: MediaReader
    options: Mapping[str, object]  # of `forward`

    def starts_with(self, prefix: "History") -> bool:
        if self.options != prefix.options or not torch.equal(self.ids[: len(prefix.ids)], prefix.ids):
            return False
        pairs = zip(self.shown, prefix.shown, strict=False)
        return len(self.shown) >= len(prefix.shown) and all(new.equals(old) for new, old in pairs)

    def after(self, prefix: "History") -> "History":
        return self._replace(ids=self.ids[len(prefix.ids) :], shown=self.shown[len(prefix.shown) :])

    def items(self) -> list[Tiled]:
        return list(self.shown)

    def media(self) -> dict[str, Tensor]:
        """As the processor returns them."""
        return self.reader.join(self.shown)


class CacheKeeper(Protocol):
    def advance(self, model: MultimodalModel, history: History) -> tuple[NemotronHCache | None, int]:
        """A cache of `history`, which the caller must not change, and how many of its ids were cached already."""


class Snapshot(NamedTuple):
    cache: NemotronHCache | None
    history: History
    model_state: object


class PrefixCache:
    """A recurrent state cannot be rolled back, so a change to the earlier history or the model starts a new cache."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None

    def advance(self, model: MultimodalModel, history: History) -> tuple[NemotronHCache | None, int]:
        # Let go of it first: the cache changes in place, and an error would leave it half changed.
        snapshot = self._snapshot
        self._snapshot = None
        if snapshot and history.starts_with(snapshot.history) and snapshot.model_state == model_state(model):
            cache = extend_cache(snapshot.cache, model, history.after(snapshot.history))
            self._snapshot = snapshot._replace(cache=cache, history=history)
            return cache, len(snapshot.history.ids)

        del snapshot  # the new cache may need its memory
        cache = extend_cache(None, model, history)
        self._snapshot = Snapshot(cache, history, model_state(model))  # only now: layers set things up on first use
        return cache, 0


def extend_cache(cache: NemotronHCache | None, model: MultimodalModel, new: History) -> NemotronHCache | None:
    """The model makes the cache: it may run the code of another release, which has a class of its own."""
    if not len(new.ids):
        return cache
    ids = new.ids[None].to(model.device)
    output = model(ids, **new.media(), **new.options, cache=cache, use_cache=True, return_dict=True, logits_to_keep=1)
    extended: NemotronHCache = output[CACHE_NAME]
    return extended
