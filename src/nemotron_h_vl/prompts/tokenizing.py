"""Prompts, which may hold the marks of `control_tokens` -> token ids, from any thread and at any length."""

import os
import re
import threading
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from tokenizers import Encoding
from transformers import BatchEncoding, PreTrainedTokenizerBase

from nemotron_h_vl.prompts.control_tokens import ANSWER, BREAK

LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# Tokenizing takes some hundreds of bytes for each character, so a longer text than this is first counted in chunks.
LONG_TEXT = 262_144
CHUNK = 16_384
TOKENS_PER_CUT = 16  # more than cutting a word in two can add

Spans: TypeAlias = Sequence[tuple[int, int]]  # each is the start and the end of a run of characters

# A call's truncation and padding are settings of the tokenizer, which all threads share.
_SETTINGS_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a DataLoader's worker could be born with the lock held
    os.register_at_fork(
        before=_SETTINGS_LOCK.acquire, after_in_parent=_SETTINGS_LOCK.release, after_in_child=_SETTINGS_LOCK.release
    )


class Pieces(NamedTuple):
    """A prompt without its marks, in the pieces that no token spans."""

    texts: list[str]
    starts: list[int]  # where each begins in the whole prompt


def encode(
    tokenizer: PreTrainedTokenizerBase, texts: str | list[str] | list[list[str]], **options: Any
) -> BatchEncoding:
    """Calls the tokenizer. The options reach no other thread, and no file that is saved later."""
    with _SETTINGS_LOCK:
        try:
            encoded: BatchEncoding = tokenizer(texts, **options)
        finally:
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
    return encoded


def tokenize(
    tokenizer: PreTrainedTokenizerBase, prompts: list[str], assistant_masks: bool, **options: Any
) -> dict[str, Any]:
    """No token spans a `BREAK`, and `ANSWER`s leave no trace in the ids."""
    rows = [_pieces_to_keep(tokenizer, prompt, truncated_length(tokenizer, options)) for prompt in prompts]
    is_broken = any(len(row.texts) > 1 for row in rows)
    if is_broken:
        encoded = encode(tokenizer, [row.texts for row in rows], is_split_into_words=True, **options)
    else:
        encoded = encode(tokenizer, [row.texts[0] for row in rows], **options)
    output = dict(encoded)
    if not assistant_masks and "offset_mapping" not in output:
        return output

    offsets = [_offsets_in_whole_text(encoded[index], row, is_broken) for index, row in enumerate(rows)]
    if "offset_mapping" in output:
        output["offset_mapping"] = offsets
    if assistant_masks:
        output["assistant_masks"] = [_answer_mask(prompt, row) for prompt, row in zip(prompts, offsets, strict=True)]
    return output


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    (only_id,) = tokenizer.encode(token, add_special_tokens=False)
    return int(only_id)


def has_token(tokenizer: PreTrainedTokenizerBase, token: str) -> bool:
    return len(tokenizer.encode(token, add_special_tokens=False)) == 1


def truncated_length(tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> int | None:
    """The most tokens that truncation leaves, or None if it is off."""
    if options.get("truncation") in (None, False, "do_not_truncate"):
        return None
    return int(options.get("max_length") or tokenizer.model_max_length)


def check_characters(prompts: Sequence[str]) -> None:
    for row, prompt in enumerate(prompts):
        found = LONE_SURROGATE.search(prompt)
        if found:
            raise ValueError(f"Prompt {row} has {found[0]!a}, which is no character. Check the encoding of its text.")


def is_far_too_long(tokenizer: PreTrainedTokenizerBase, prompt: str, limit: int) -> bool:
    """Whether it is known, without tokenizing all of it, to have more than `limit` tokens."""
    text = prompt.replace(ANSWER, "").replace(BREAK, "")
    return _characters_holding(tokenizer, text, limit, from_end=False) is not None


def _characters_holding(tokenizer: PreTrainedTokenizerBase, text: str, tokens: int, from_end: bool) -> int | None:
    """How many characters at one end of a long text surely hold more than `tokens`. None if it may have no more."""
    if len(text) <= LONG_TEXT:
        return None
    counted = 0
    for length in range(CHUNK, len(text), CHUNK):
        start = len(text) - length if from_end else length - CHUNK
        ids = encode(tokenizer, text[start : start + CHUNK], add_special_tokens=False, verbose=False)["input_ids"]
        counted += len(ids) - TOKENS_PER_CUT
        if counted > tokens:
            return length
    return None


def _pieces_to_keep(tokenizer: PreTrainedTokenizerBase, prompt: str, max_length: int | None) -> Pieces:
    """Leaves out the part of a long prompt that truncation is sure to drop."""
    texts = prompt.replace(ANSWER, "").split(BREAK)
    *starts, total = [0, *accumulate(len(text) for text in texts)]
    from_end = tokenizer.truncation_side == "left"
    length = None if max_length is None else _characters_holding(tokenizer, "".join(texts), max_length, from_end)
    if length is None:
        return Pieces(texts, starts)

    first = total - length if from_end else 0
    last = first + length
    kept = Pieces([], [])
    for text, start in zip(texts, starts, strict=True):
        if start < last and start + len(text) > first:
            kept.texts.append(text[max(first - start, 0) : last - start])
            kept.starts.append(max(first, start))
    return kept


def _offsets_in_whole_text(encoding: Encoding, pieces: Pieces, is_broken: bool) -> Spans:
    """The tokenizer counts each token's characters from the start of its piece."""
    offsets = []
    for (start, end), word in zip(encoding.offsets, encoding.word_ids, strict=True):
        if word is None:  # padding, or an added <s>
            shift = 0
        else:
            shift = pieces.starts[word if is_broken else 0]
        offsets.append((start + shift, end + shift))
    return offsets


def _answer_mask(prompt: str, offsets: Spans) -> list[int]:
    """1 for each token that overlaps an answer."""
    sections = prompt.replace(BREAK, "").split(ANSWER)  # every second one is an answer
    section_ends = list(accumulate(len(section) for section in sections))
    answer_starts = section_ends[:-1:2]
    answer_ends = section_ends[1::2]
    mask = []
    for start, end in offsets:
        answer = bisect_right(answer_ends, start)  # the first that ends after the token starts
        mask.append(int(answer < len(answer_starts) and answer_starts[answer] < end))
    return mask
