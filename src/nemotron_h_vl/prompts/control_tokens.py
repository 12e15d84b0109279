"""Escape control tokens: one in a message is tokenized as plain text, and only the template's become control tokens.

The template is rendered with a mark inside each of its own control tokens. So any unmarked one in the result came from
a message, even if it formed only when parts were joined or a flag was deleted. The marks then change places, and the
tokenizer is made to break the text at each of them.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

# The marks are random, so that no message can hold them.
BREAK = f"\ue000{secrets.token_hex(12)}\ue001"  # no token spans it
ANSWER = f"\ue000{secrets.token_hex(12)}\ue001"  # at the start and the end of each of the assistant's answers
LONE_SURROGATE = re.compile("[\ud800-\udfff]")

Spans: TypeAlias = Sequence[tuple[int, int]]  # each is the start and the end of a run of characters


class ControlTokens:
    """The tokenizer's special tokens, and the media tokens even if it does not call them special."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, media_tokens: Iterable[str]) -> None:
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted({*special, *media_tokens}, key=lambda token: (-len(token), token))
        self.pattern = re.compile("|".join(re.escape(token) for token in longest_first))

    def mark(self, text: str) -> str:
        """The mark goes before the closing bracket, where plain text is split into words anyway."""
        return self.pattern.sub(lambda match: match[0][:-1] + BREAK + match[0][-1], text)

    def escape_unmarked(self, rendered: str) -> str:
        """The output of a marked template -> the same text, with marks in the messages' tokens instead."""
        return "".join(self.mark(piece) for piece in rendered.split(BREAK))


def delimit_answers(rendered: str, answers: Spans) -> str:
    """Marks, unlike indices, stay in place when the placeholders around them grow."""
    cuts = [0]
    for start, end in answers:
        cuts += [start, end]
    cuts.append(len(rendered))
    return ANSWER.join(rendered[start:end] for start, end in pairwise(cuts))


def break_at_answers(delimited: str) -> str:
    """`generate` cannot merge the prompt's last characters with the answer's first, so training must not either."""
    return delimited.replace(ANSWER, BREAK + ANSWER)


def tokenize(
    tokenizer: PreTrainedTokenizerBase, prompts: list[str], assistant_masks: bool, **options: Any
) -> dict[str, Any]:
    """Tokenize prompts that may hold marks. No token spans a `BREAK`, and `ANSWER`s leave no trace in the ids."""
    _check_characters(prompts)
    pieces = [prompt.replace(ANSWER, "").split(BREAK) for prompt in prompts]
    is_broken = any(len(row) > 1 for row in pieces)
    if is_broken:
        encoded = tokenizer(pieces, is_split_into_words=True, **options)
    else:
        encoded = tokenizer([row[0] for row in pieces], **options)
    output = dict(encoded)
    if not assistant_masks and "offset_mapping" not in output:
        return output

    offsets = []
    for row in range(len(prompts)):
        encoding = encoded[row]
        offsets.append(_offsets_in_whole_text(encoding, pieces[row]) if is_broken else encoding.offsets)
    if "offset_mapping" in output:
        output["offset_mapping"] = offsets
    if assistant_masks:
        output["assistant_masks"] = [_answer_mask(prompt, row) for prompt, row in zip(prompts, offsets, strict=True)]
    return output


def _check_characters(prompts: list[str]) -> None:
    for row, prompt in enumerate(prompts):
        found = LONE_SURROGATE.search(prompt)
        if found:
            raise ValueError(f"Prompt {row} has {found[0]!a}, which is no character. Check the encoding of its text.")


def _offsets_in_whole_text(encoding: Encoding, pieces: list[str]) -> Spans:
    """The tokenizer counts each token's characters from the start of its piece."""
    piece_starts = [0, *accumulate(len(piece) for piece in pieces)]
    offsets = []
    for (start, end), piece in zip(encoding.offsets, encoding.word_ids, strict=True):
        shift = 0 if piece is None else piece_starts[piece]  # padding and an added <s> are in no piece
        offsets.append((start + shift, end + shift))
    return offsets


def _answer_mask(prompt: str, offsets: Spans) -> list[int]:
    """1 for each token that overlaps an answer."""
    sections = prompt.replace(BREAK, "").split(ANSWER)  # every second one is an answer
    section_ends = list(accumulate(len(section) for section in sections))
    answers = list(zip(section_ends[:-1:2], section_ends[1::2], strict=True))
    mask = []
    for start, end in offsets:
        overlaps = any(start < answer_end and end > answer_start for answer_start, answer_end in answers)
        mask.append(int(overlaps))
    return mask
