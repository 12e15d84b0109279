"""Gather prompts of like length into batches, while only a few batches' worth wait."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")

LENGTH_RATIO = 1.25  # of the longest prompt of a batch to the shortest, at most
WAITING_BATCHES = 3


class Batcher(Generic[Item]):
    """`most_tokens` counts padding too, and may be lowered at any time. A prompt that is longer goes alone."""

    def __init__(self, most_rows: int, most_tokens: float) -> None:
        self.most_rows = most_rows
        self.most_tokens = most_tokens
        self._groups: dict[Hashable, list[tuple[Item, int]]] = {}

    def add(self, item: Item, length: int, kind: Hashable = None) -> None:
        """Only items of one kind share a batch."""
        size_class = math.floor(math.log(length, LENGTH_RATIO))
        self._groups.setdefault((kind, size_class), []).append((item, length))

    def take(self, is_last: bool = False) -> list[Item]:
        """A full batch; or the fullest, if too much is waiting or no more will come; or else nothing."""
        fills = {key: len(group) / self._capacity(group) for key, group in self._groups.items()}
        if not fills:
            return []
        key = max(fills, key=fills.__getitem__)
        if fills[key] < 1 and sum(fills.values()) < WAITING_BATCHES and not is_last:
            return []
        group = self._groups.pop(key)
        capacity = self._capacity(group)
        if group[capacity:]:
            self._groups[key] = group[capacity:]
        return [item for item, _ in group[:capacity]]

    def _capacity(self, group: list[tuple[Item, int]]) -> int:
        longest = max(length for _, length in group)
        return max(1, int(min(self.most_rows, self.most_tokens / longest)))
