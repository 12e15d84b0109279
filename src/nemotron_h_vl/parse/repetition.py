"""A way out when Parse repeats itself."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessor

# The vocabulary has the x tokens, the y tokens and the classes in this order, with nothing between.
X_TOKENS, Y_TOKENS, FIRST_CLASSES = 1024, 1280, 14
LONGEST_LOOP, MOST_REPEATS = 5, 10


class LoopBreaker(LogitsProcessor):
    """When a few tokens repeat more than ten times, only an x token may follow, which ends the block. Once a block."""

    def __init__(self, first_class_id: int, prompt_length: int) -> None:
        self.first_class, self.first_y, self.prompt_length = first_class_id, first_class_id - Y_TOKENS, prompt_length
        self.x_tokens = slice(self.first_y - X_TOKENS, self.first_y)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        written = input_ids[:, self.prompt_length :]
        for row, tail in enumerate(written[:, -LONGEST_LOOP * (MOST_REPEATS + 1) :].tolist()):
            if _ends_in_loop(tail) and self._is_first_loop(written[row].tolist()):
                allowed = torch.full_like(scores[row], -torch.inf)
                allowed[self.x_tokens] = scores[row, self.x_tokens]
                if allowed.isfinite().any():  # none is, where the end is forced
                    scores = scores.index_copy(0, input_ids.new_tensor([row]), allowed[None])
        return scores

    def _is_first_loop(self, ids: list[int]) -> bool:
        start = max((at + 1 for at in range(1, len(ids)) if self._is_class(ids[at - 1], ids[at])), default=0)
        block = ids[start:]
        return _ends_in_loop(block) and not any(_ends_in_loop(block[:end]) for end in range(len(block)))

    def _is_class(self, before: int, token: int) -> bool:
        """Later classes, such as Chart, lie among other added tokens. They show by following a y token."""
        is_after_y = self.first_y <= before < self.first_class
        return token >= self.first_class and (token < self.first_class + FIRST_CLASSES or is_after_y)


def _ends_in_loop(ids: Sequence[int]) -> bool:
    copies = MOST_REPEATS + 1
    return any(
        len(ids) >= size * copies and ids[-size * copies : -size] == ids[-size * MOST_REPEATS :]
        for size in range(1, LONGEST_LOOP + 1)
    )
