"""Nano's media tokens, and what the published tokenizer needs before it can be used with them."""

from transformers import PreTrainedTokenizerBase

IMAGE_TOKEN = "<image>"
IMAGE_START = "<img>"
IMAGE_END = "</img>"
VIDEO_TOKEN = "<video>"
MEDIA_TOKENS = (IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN)


def prepare_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Changes the tokenizer in place, so that what is saved from it needs no change. No token gets another id."""
    if not _has_token(tokenizer, IMAGE_TOKEN):
        raise ValueError(f"The tokenizer has no {IMAGE_TOKEN} token. Use the tokenizer files of the checkpoint.")
    if not _has_token(tokenizer, VIDEO_TOKEN):
        raise ValueError(f"The tokenizer has no {VIDEO_TOKEN} token. Use the tokenizer files of the checkpoint.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    (only_id,) = tokenizer.encode(token, add_special_tokens=False)
    return int(only_id)


def _has_token(tokenizer: PreTrainedTokenizerBase, token: str) -> bool:
    return len(tokenizer.encode(token, add_special_tokens=False)) == 1
