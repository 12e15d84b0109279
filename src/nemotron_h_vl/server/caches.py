"""The caches of recent conversations, within a bound on their memory."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from nemotron_h_vl.chat.media_decoder import Decoded
from nemotron_h_vl.chat.prefix_cache import History, extend_cache
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel

MAX_ENTRIES = 32


@dataclass(frozen=True, eq=False)
class Entry:
    history: History
    cache: NemotronHCache
    ends_with_media: bool
    sizes: dict[int, int]  # bytes by the id of their owner, since entries share tiles


class CachePool:
    """For a model that does not change. A kept cache is never written to, so a request that fails cannot spoil one.

    A recurrent state cannot be rolled back, so a cache serves only a prompt that starts with all of it. Two are kept
    of a prompt: one of its history, for the next turn, and one that ends with its media, for another question on them.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.entries: list[Entry] = []  # the next to be dropped is first

    @property
    def size(self) -> int:
        sizes: dict[int, int] = {}
        for entry in self.entries:
            sizes |= entry.sizes
        return sum(sizes.values())

    def clear(self) -> None:
        self.entries = []

    def find_decoded(self, kind: str, data_url: str) -> Decoded | None:
        """A client sends a conversation's files again with every turn."""
        for entry in reversed(self.entries):
            for kept in entry.history.items():
                if isinstance(kept, Decoded) and kept.item.kind == kind and kept.item.source == data_url:
                    return kept
        return None

    def advance(self, model: MultimodalModel, history: History) -> tuple[NemotronHCache, int]:
        """A cache of `history`, which the caller must not change, and how many positions it took from a kept one."""
        usable = [entry for entry in self.entries if history.starts_with(entry.history)]
        entry = max(usable, key=_length, default=None)
        reused = 0 if entry is None else entry.cache.lengths[0]
        if entry is not None:
            self.entries.remove(entry)
            self.entries.append(entry)

        media_end = _end_of_media(model, history.ids)
        if self.max_bytes and media_end > _length(entry):
            entry = self._extend(entry, model, history._replace(ids=history.ids[:media_end]), ends_with_media=True)
        if entry is None or len(history.ids) > _length(entry):
            entry = self._extend(entry, model, history, ends_with_media=False)
        return entry.cache, reused

    def _extend(self, start: Entry | None, model: MultimodalModel, history: History, ends_with_media: bool) -> Entry:
        if start is None:
            cache = extend_cache(None, model, history)
        else:
            cache = extend_cache(copy.deepcopy(start.cache), model, history.after(start.history))
        assert cache is not None
        entry = Entry(history, cache, ends_with_media, _sizes(history, cache))
        if sum(entry.sizes.values()) > self.max_bytes:
            return entry

        # A turn that has been continued is needed again only if the client edits what follows it.
        if start is not None and start in self.entries and not start.ends_with_media:
            self.entries.remove(start)
            self.entries.insert(0, start)
        self.entries.append(entry)
        while len(self.entries) > MAX_ENTRIES or self.size > self.max_bytes:
            del self.entries[0]
        return entry


def _length(entry: Entry | None) -> int:
    return 0 if entry is None else len(entry.history.ids)


def _end_of_media(model: MultimodalModel, ids: Tensor) -> int:
    positions = torch.isin(ids, torch.tensor(list(model.media_token_ids()))).nonzero()
    return int(positions[-1]) + 1 if len(positions) else 0


def _sizes(history: History, cache: NemotronHCache) -> dict[int, int]:
    tensors = [history.ids, *(tensor for layer in cache.layers for tensor in layer.tensors.values())]
    sizes = {id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}
    for kept in history.items():
        source = kept.item.source if isinstance(kept, Decoded) else None
        sizes[id(kept)] = kept.nbytes + (len(source) if isinstance(source, str) else 0)
    return sizes
