"""Close the reasoning when it has used its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from nemotron_h_vl.chat.replies import THINKING_END, begun_tag

CLOSING = f"\n{THINKING_END}\n\n"  # as the template writes it


class ThinkingBudget(LogitsProcessor):
    """Keeps no state, so rows may be reordered or rewound. It reads the ids only in the few steps after the budget."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, budget: int, prompt_length: int, thinking: Sequence[bool]
    ) -> None:
        self.tokenizer = tokenizer
        self.budget = budget
        self.prompt_length = prompt_length
        self.thinking = thinking

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        past_budget = input_ids.shape[1] - self.prompt_length - self.budget
        if not 0 <= past_budget < len(CLOSING):  # each token has at least one character
            return scores
        scores = scores.clone()
        copies = len(input_ids) // len(self.thinking)
        within_budget = input_ids[:, self.prompt_length : self.prompt_length + self.budget]
        for row, tokens in enumerate(within_budget.tolist()):
            closing = self._closing(tokens) if self.thinking[row // copies] else []
            if past_budget < len(closing):
                scores[row] = -torch.inf
                scores[row, closing[past_budget]] = 0
        return scores

    def _closing(self, tokens: list[int]) -> list[int]:
        """The tokens that are still needed. The tag is ordinary text, so the model may be halfway through it."""
        text = str(self.tokenizer.decode(tokens))
        if THINKING_END in text:
            return []
        begun = begun_tag(text, THINKING_END)
        rest = CLOSING.lstrip().removeprefix(begun) if begun else CLOSING
        closing: list[int] = self.tokenizer.encode(rest, add_special_tokens=False)
        return closing
