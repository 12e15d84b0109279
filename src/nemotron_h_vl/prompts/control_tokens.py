"""Keep text as text: a control token that someone typed is spelled out, and only the template's are real.

The template is rendered with a mark inside each of its own control tokens. So any unmarked one in the result was
typed, even if it formed only when parts were joined or a flag was deleted. The marks then change places, and the
tokenizer is made to break the text at each of them.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

# Random, so that nobody can type them.
BREAK, ANSWER = (f"\ue000{secrets.token_hex(12)}\ue001" for _ in range(2))
Spans = Sequence[tuple[int, int]]


class ControlTokens:
    def __init__(self, tokenizer: Any, media_tokens: Iterable[str]) -> None:
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        longest_first = sorted({*special, *media_tokens}, key=lambda token: (-len(token), token))
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))

    def mark(self, text: str) -> str:
        """Before the closing bracket, where ordinary text is split into words anyway."""
        return self.pattern.sub(lambda token: token[0][:-1] + BREAK + token[0][-1], text)

    def mark_typed(self, rendered: str) -> str:
        """The output of a marked template -> the same text, with marks in the typed tokens instead."""
        return "".join(map(self.mark, rendered.split(BREAK)))


def delimit_answers(rendered: str, answers: Spans) -> str:
    """Marks, unlike indices, stay in place when the placeholders around them grow."""
    cuts = [0, *(index for span in answers for index in span), len(rendered)]
    return ANSWER.join(rendered[start:end] for start, end in pairwise(cuts))


def break_at_answers(delimited: str) -> str:
    """`generate` cannot merge the prompt's last characters with the answer's first, so training must not either."""
    return delimited.replace(ANSWER, BREAK + ANSWER)


def tokenize(tokenizer: Any, prompts: list[str], assistant_masks: bool, **options: Any) -> dict[str, Any]:
    """Tokenize prompts that may hold marks. No token spans a `BREAK`, and `ANSWER`s leave no trace in the ids."""
    for row, prompt in enumerate(prompts):
        if half := re.search("[\ud800-\udfff]", prompt):
            raise ValueError(f"Prompt {row} has {half[0]!a}, which is no character. Check the encoding of its text.")
    pieces = [prompt.replace(ANSWER, "").split(BREAK) for prompt in prompts]
    is_broken = any(len(row) > 1 for row in pieces)
    if is_broken:
        encoded = tokenizer(pieces, is_split_into_words=True, **options)
    else:
        encoded = tokenizer([row[0] for row in pieces], **options)
    output = dict(encoded)
    if assistant_masks or "offset_mapping" in output:
        offsets = [_offsets(encoded[row], pieces[row], is_broken) for row in range(len(prompts))]
        if "offset_mapping" in output:
            output["offset_mapping"] = offsets
        if assistant_masks:
            output["assistant_masks"] = list(map(_answer_mask, prompts, offsets))
    return output


def _offsets(encoding: Any, pieces: list[str], is_broken: bool) -> Spans:
    """Each token's characters in the whole text. The tokenizer counts them from the start of its piece."""
    starts = [0, *accumulate(map(len, pieces))]
    shifts = (starts[piece] if is_broken and piece is not None else 0 for piece in encoding.word_ids)
    return [(start + shift, end + shift) for (start, end), shift in zip(encoding.offsets, shifts, strict=True)]


def _answer_mask(prompt: str, offsets: Spans) -> list[int]:
    cuts = list(accumulate(map(len, prompt.replace(BREAK, "").split(ANSWER))))
    answers = list(zip(cuts[:-1:2], cuts[1::2], strict=True))
    return [int(any(start < last and end > first for first, last in answers)) for start, end in offsets]
