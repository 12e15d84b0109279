"""The log-probabilities of the model itself, before penalties, grammars and the temperature, as vLLM gives them."""

from collections import deque
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

IMPOSSIBLE = -9999.0  # OpenAI's value for it; JSON has no infinity
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Logprobs(LogitsProcessor):
    """Goes ahead of the other logits processors. On a GPU, a token is known only after the next step's logits."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, top: int, names_by_id: bool) -> None:
        self.tokenizer = tokenizer
        self.top = top
        self.names_by_id = names_by_id
        self.rows: deque[Tensor] = deque()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.rows.append(scores[0].log_softmax(0).clamp(min=IMPOSSIBLE))
        return scores

    def entry(self, token: int) -> dict[str, Any]:
        """OpenAI's entry for the reply's next token."""
        row = self.rows.popleft()
        logprobs, ids = row.topk(self.top)
        top = [self._describe(*candidate) for candidate in zip(ids.tolist(), logprobs.tolist(), strict=True)]
        return self._describe(token, row[token].item()) | {"top_logprobs": top}

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        text = str(self.tokenizer.decode([token]))
        content = list(text.encode())
        if "\N{REPLACEMENT CHARACTER}" in text:  # a part of a character, which only the vocabulary's spelling shows
            content = [BYTE_OF_CHARACTER[character] for character in self.tokenizer.convert_ids_to_tokens(token)]
        return {"token": f"token_id:{token}" if self.names_by_id else text, "logprob": logprob, "bytes": content}
