"""Nano's media and grounding tokens, and what the published tokenizer needs before it can be used with them."""

from transformers import AddedToken, PreTrainedTokenizerBase

from nemotron_h_vl.prompts.tokenizing import has_token, token_id

IMAGE_TOKEN = "<image>"
IMAGE_START = "<img>"
IMAGE_END = "</img>"
VIDEO_TOKEN = "<video>"
MEDIA_TOKENS = (IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN)
# They name a thing and say where it is, as in <ref>dog</ref><box>[[1, 2, 3, 4]]</box>.
GROUNDING_TOKENS = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")
PUBLISHED_VIDEO_TOKEN_ID = 131081  # video_context_token_id in config.json


def prepare_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Changes the tokenizer in place, so that what is saved from it needs no change. No token gets another id."""
    if not has_token(tokenizer, IMAGE_TOKEN):
        raise ValueError(f"The tokenizer has no {IMAGE_TOKEN} token. Use the tokenizer files of the checkpoint.")
    if not has_token(tokenizer, VIDEO_TOKEN):
        _add_video_token(tokenizer)
    _make_grounding_tokens_ordinary(tokenizer)


def _add_video_token(tokenizer: PreTrainedTokenizerBase) -> None:
    """The published tokenizer.json ends just before this token."""
    next_id = len(tokenizer)
    if next_id != PUBLISHED_VIDEO_TOKEN_ID:
        raise ValueError(
            f"The tokenizer has no {VIDEO_TOKEN} token. Added now, it would get the id {next_id}, and the published "
            f"model expects {PUBLISHED_VIDEO_TOKEN_ID}. Use the tokenizer files of the checkpoint, and add tokens of "
            f"your own only after {VIDEO_TOKEN}. For another vocabulary, add {VIDEO_TOKEN} yourself and put its id in "
            "config.json as video_context_token_id."
        )
    tokenizer.add_tokens([AddedToken(VIDEO_TOKEN, special=True, normalized=False)], special_tokens=True)


def _make_grounding_tokens_ordinary(tokenizer: PreTrainedTokenizerBase) -> None:
    """They are published as special tokens, but they are content.

    As ordinary added tokens, they are not escaped in a message, and `skip_special_tokens=True` keeps them.
    """
    tokens = [token for token in tokenizer.added_tokens_decoder.values() if token.content in GROUNDING_TOKENS]
    if not tokens:
        return
    tokenizer.extra_special_tokens = [
        token for token in tokenizer.extra_special_tokens if str(token) not in GROUNDING_TOKENS
    ]
    if any(token.special or _is_skipped(tokenizer, token.content) for token in tokens):
        tokenizer.add_tokens([AddedToken(token.content, special=False, normalized=False) for token in tokens])
        # The backend goes on skipping a token that was once special, until it is rebuilt as unpickling does.
        backend = tokenizer.backend_tokenizer
        backend.__setstate__(backend.__getstate__())


def _is_skipped(tokenizer: PreTrainedTokenizerBase, token: str) -> bool:
    return not tokenizer.decode([token_id(tokenizer, token)], skip_special_tokens=True)
