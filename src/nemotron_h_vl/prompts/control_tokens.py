"""Escape control tokens: one in a message is tokenized as plain text, and only the template's become control tokens.

The template is rendered with a mark inside each of its own control tokens. So any unmarked one in the result came from
a message, even if it formed only when parts were joined or a flag was deleted. The marks then change places, and the
tokenizer is made to break the text at each of them.
"""

import re
import secrets
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

# The marks are random, so that no message can hold them.
BREAK = f"\ue000{secrets.token_hex(12)}\ue001"  # no token spans it
ANSWER = f"\ue000{secrets.token_hex(12)}\ue001"  # at the start and the end of each of the assistant's answers
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")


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


def mark_answers(template: str) -> str:
    """Makes each `generation` tag write an `ANSWER`. Marks, unlike indices, stay in place when placeholders grow."""
    # Block tags, so that the white space around them is trimmed as it was.
    return GENERATION_TAG.sub(rf"{{%\1 if true %}}{ANSWER}{{% endif \2%}}", template)


def break_at_answers(delimited: str) -> str:
    """`generate` cannot merge the prompt's last characters with the answer's first, so training must not either."""
    return delimited.replace(ANSWER, BREAK + ANSWER)
