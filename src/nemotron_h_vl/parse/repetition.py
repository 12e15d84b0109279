"""A way out when Parse repeats itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

# The vocabulary has the x tokens, the y tokens and the classes in this order, with nothing between.
X_TOKENS = 1024
Y_TOKENS = 1280
FIRST_CLASSES = 14

LONGEST_LOOP = 5
MOST_REPEATS = 10


class LoopBreaker(LogitsProcessor):
    """When a few tokens repeat more than ten times, only an x token may follow, which ends the block. Once a block."""

    def __init__(self, first_class_id: int, prompt_length: int) -> None:
        self.prompt_length = prompt_length
        self.first_class = first_class_id
        self.first_y = first_class_id - Y_TOKENS
        self.x_tokens = slice(self.first_y - X_TOKENS, self.first_y)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        written = input_ids[:, self.prompt_length :]
        tails = written[:, -LONGEST_LOOP * (MOST_REPEATS + 1) :].tolist()
        for row, tail in enumerate(tails):
            if _ends_in_loop(tail) and self._is_first_loop(written[row].tolist()):
                allowed = torch.full_like(scores[row], -torch.inf)
                allowed[self.x_tokens] = scores[row, self.x_tokens]
                if allowed.isfinite().any():  # none is, where the end is forced
                    scores = scores.index_copy(0, input_ids.new_tensor([row]), allowed[None])
        return scores

    def _is_first_loop(self, ids: list[int]) -> bool:
        block_ends = [at + 1 for at in range(1, len(ids)) if self._is_class(ids[at - 1], ids[at])]
        block = ids[max(block_ends, default=0) :]
        return _ends_in_loop(block) and not any(_ends_in_loop(block[:end]) for end in range(len(block)))

    def _is_class(self, before: int, token: int) -> bool:
        """Later classes, such as Chart, lie among other added tokens. They show by following a y token."""
        is_after_y = self.first_y <= before < self.first_class
        return token >= self.first_class and (token < self.first_class + FIRST_CLASSES or is_after_y)


def _ends_in_loop(ids: Sequence[int]) -> bool:
    for size in range(1, LONGEST_LOOP + 1):
        length = size * (MOST_REPEATS + 1)
        tail = ids[-length:]
        if len(tail) == length and tail[:-size] == tail[size:]:
            return True
    return False
