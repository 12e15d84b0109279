"""Hold the answer to a grammar, and leave the reasoning before it free."""

from collections.abc import Sequence
from functools import lru_cache

import llguidance
import llguidance.hf
import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from nemotron_h_vl.chat.replies import THINKING_END

# The tag is ordinary text, and the token with its ">" may also hold the answer's start. So the grammar takes over
# before that token.
HANDOVER = THINKING_END.removesuffix(">")
START = r'start: "\n"? answer "\n"?'  # the model ends its turn with a newline
START_AFTER_REASONING = r'start: ">" "\n"? "\n"? answer "\n"?'


@lru_cache(maxsize=2)  # it takes a second to build
def _vocabulary(tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    return llguidance.hf.from_tokenizer(tokenizer, size, list(stop_ids) or None)  # type: ignore[arg-type]


class Grammar:
    """`rules` define `answer`."""

    def __init__(self, rules: str, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> None:
        self.vocabulary = _vocabulary(tokenizer, len(tokenizer), tuple(stop_ids))
        self.direct = self._compile(f"{START}\n{rules}")
        self.after_reasoning = self._compile(f"{START_AFTER_REASONING}\n{rules}")

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0)
        _check(matcher)
        return matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().splitlines()[0]  # the rest quotes the grammar
        reason = reason.rpartition("failed to compile JSON schema: ")[2]  # without its place in the grammar
        raise ValueError(f"The schema cannot be enforced: {reason}. Correct it, or leave that part out.")


class Row:
    """Follows the tokens of one reply."""

    def __init__(self, grammar: Grammar, thinking: bool) -> None:
        self.grammar = grammar
        self.tokens: list[int] = []
        self.reasoning = b""  # its last bytes
        self.matcher = None if thinking else grammar.direct.deep_copy()
        self.has_ended = False

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self.has_ended or token in self.grammar.vocabulary.eos_tokens:
            self.has_ended = True
        elif self.matcher is None:
            self._add_to_reasoning(token)
        else:
            # A token that the mask ruled out is a wrong draft or a lost beam, which generate will drop.
            self.has_ended = not self.matcher.try_consume_tokens([token])
            _check(self.matcher)

    def _add_to_reasoning(self, token: int) -> None:
        vocabulary = self.grammar.vocabulary
        self.reasoning = self.reasoning[-len(THINKING_END) :] + vocabulary.decode_bytes([token])
        _, tag, after = self.reasoning.partition(THINKING_END.encode())
        if tag or self.reasoning.endswith(HANDOVER.encode()):
            self.matcher = self.grammar.after_reasoning.deep_copy()
        if self.matcher is not None and tag:  # with a tokenizer that has the tag's end inside a token
            self.matcher.consume_tokens(vocabulary.tokenize_bytes(b">" + after))

    def forbidden(self, width: int) -> Tensor:
        """(width,) booleans, for the next token. The model's head may be wider than the vocabulary."""
        forbidden = torch.zeros(width, dtype=torch.bool)
        if self.has_ended:
            return forbidden
        if self.matcher is None:  # a turn that ended here would have no answer
            forbidden[self.grammar.vocabulary.eos_tokens] = True
            return forbidden
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)[:width]
        _check(self.matcher)
        forbidden[: len(allowed)] = allowed == 0
        forbidden[len(allowed) :] = True
        return forbidden


class GrammarConstraint(LogitsProcessor):
    """A row that was reordered or rewound, by beam search or speculative decoding, is followed again from its start."""

    def __init__(self, grammar: Grammar, prompt_length: int, thinking: Sequence[bool]) -> None:
        self.grammar = grammar
        self.prompt_length = prompt_length
        self.thinking = thinking
        self.rows: dict[int, Row] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        copies = len(input_ids) // len(self.thinking)
        masks = []
        for index, tokens in enumerate(input_ids[:, self.prompt_length :].tolist()):
            row = self.rows.get(index)
            if row is None or tokens[: len(row.tokens)] != row.tokens:
                row = Row(self.grammar, self.thinking[index // copies])
                self.rows[index] = row
            for token in tokens[len(row.tokens) :]:
                row.add(token)
            masks.append(row.forbidden(scores.shape[1]))
        scores = scores.masked_fill(torch.stack(masks).to(scores.device), -torch.inf)
        if scores.amax(dim=1).isneginf().any():
            raise ValueError(
                "Every token that the schema allows is ruled out by another option, such as min_new_tokens or "
                "no_repeat_ngram_size. Leave that option out."
            )
        return scores
