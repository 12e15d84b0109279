"""Draft tokens from a text that is probably on the page, such as a PDF's own.

The model mostly copies such a text, but in an order of its own and with markup between. So its latest tokens are looked
up in the text, and what follows them there is proposed. A wrong proposal costs time, and never changes a token.
"""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MATCH_LENGTHS = (6, 4, 3, 2, 1)  # the numbers of latest tokens that are looked up, until one is found
SURE_LENGTH = 4  # after such a match, the text is a better guess than the head's, which costs a product more
NEARBY = 4  # tokens past the place where the model was last seen reading
# After a shorter match than the longest, the text is used only if it has foreseen this share of the latest tokens.
LEAST_HIT_RATE = 0.35
RECENT_TOKENS = 20

MOST_CHARACTERS = 100_000  # far more than the model can write for a page
UNSPACED = r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"  # Chinese and Japanese
# PDFium writes a hyphen that ends a line as one of the first two characters.
BREAK_IN_WORD = re.compile(rf"[\x02\ufffe\xad]\s*|(?<=[^\W\d_])-\r?\n(?=[^\W\dA-Z_])|(?<={UNSPACED})\r?\n")
LIGATURE = re.compile("[\ufb00-\ufb06]")
SURROGATE = re.compile("[\ud800-\udfff]")


def as_running_text(text: str) -> str:
    """A page's text as the model would write it: without the breaks and ligatures of its typesetting."""
    text = SURROGATE.sub("", text[:MOST_CHARACTERS])
    text = LIGATURE.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return " ".join(BREAK_IN_WORD.sub("", text).split())


class Match(NamedTuple):
    end: int  # the place in the text after the matched tokens
    length: int


class TextLookup:
    """Follows the model through the text."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = list(ids)
        self.ends: dict[tuple[int, ...], list[int]] = defaultdict(list)  # of each run of tokens, in order
        for length in MATCH_LENGTHS:
            for end in range(length, len(self.ids)):
                self.ends[tuple(self.ids[end - length : end])].append(end)
        self.written: list[int] = []
        self.place = 0  # where the model was last seen reading
        self.match: Match | None = None  # of the tokens written so far
        self.hit_rate = 0.0

    @property
    def is_reliable(self) -> bool:
        is_long_match = self.match is not None and self.match.length == MATCH_LENGTHS[0]
        return self.hit_rate >= LEAST_HIT_RATE or is_long_match

    def add(self, token: int) -> None:
        """The model has written this."""
        is_hit = self.following(self.match, 1) == [token]
        self.hit_rate += (is_hit - self.hit_rate) / RECENT_TOKENS
        self.written.append(token)
        self.match = self.find()
        if self.match and (self.match.length >= SURE_LENGTH or 0 < self.match.end - self.place <= NEARBY):
            self.place = self.match.end

    def find(self, guessed: Sequence[int] = ()) -> Match | None:
        """The longest match of the latest tokens and then these. Among equals, the next one in the text."""
        latest = (*self.written[-MATCH_LENGTHS[0] :], *guessed)
        for length in MATCH_LENGTHS:
            ends = self.ends.get(latest[-length:]) if length <= len(latest) else None
            if ends:
                return Match(ends[bisect_left(ends, self.place + 1) % len(ends)], length)
        return None

    def following(self, match: Match | None, count: int) -> list[int]:
        return [] if match is None else self.ids[match.end : match.end + count]


class TextDrafter:
    """A `Guess` for one page. The head, if there is one, bridges the markup and the places where the text differs."""

    def __init__(self, ids: Sequence[int], most_tokens: int, head: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        self.lookup = TextLookup(ids)
        self.most_tokens = most_tokens
        self.head = head

    def __call__(self, hidden: Tensor, token: Tensor) -> Tensor:
        lookup = self.lookup
        match = lookup.match
        is_sure = lookup.is_reliable and match is not None and match.length >= SURE_LENGTH
        drafts: list[int] = []
        if self.head is not None and not is_sure:
            drafts.append(int(self.head(hidden, token)))
            match = lookup.find(drafts)
        if lookup.is_reliable:
            drafts += lookup.following(match, self.most_tokens - len(drafts))
        return torch.tensor([drafts], dtype=torch.long)
