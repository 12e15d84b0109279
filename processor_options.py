"""The names that the processor takes, so that no option is accepted and ignored."""

from collections.abc import Collection, Iterable
from typing import Any

from transformers.processing_utils import TextKwargs

from .image_processing import ImageSettings
from .media_limits import LIMIT_NAMES

# The outputs that list media in order, so that a longer history or a further row only appends to them.
MEDIA_KEYS = ("pixel_values", "num_patches", "pixel_values_videos", "video_num_frames")
MEDIA_OPTIONS = {*LIMIT_NAMES, "fps", "num_frames", "video_metadata"}
TEXT_OPTIONS = set(TextKwargs.__annotations__) - {
    *("return_mm_token_type_ids", "return_text_replacement_offsets", "sanitize_control_tokens"),
    *("is_split_into_words", "return_overflowing_tokens"),
}
OPTION_GROUPS = ("text_kwargs", "images_kwargs", "videos_kwargs", "common_kwargs")
LOAD_OPTIONS = {
    *ImageSettings.__annotations__,
    *("image_processor", "tokenizer", "chat_template", "config", "return_unused_kwargs"),
    *("cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    *("trust_remote_code", "use_fast", "backend", "fix_mistral_regex", "model_max_length", "add_bos_token"),
    *("padding_side", "truncation_side", "bos_token", "eos_token", "pad_token", "unk_token"),
    # The model's options, which scripts often pass to every from_pretrained alike.
    *("dtype", "torch_dtype", "device_map"),
}


def flatten_options(given: dict[str, Any]) -> dict[str, Any]:
    """Options come flat, or in groups such as `images_kwargs={...}`."""
    options = {name: value for name, value in given.items() if name not in OPTION_GROUPS}
    for group in OPTION_GROUPS:
        options = merge_options(options, given.get(group) or {})
    refuse_unknown(options, MEDIA_OPTIONS | TEXT_OPTIONS)
    return options


def merge_options(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    if twice := sorted(options.keys() & more.keys()):
        raise TypeError(f"{', '.join(twice)} was given twice, directly and in a group of options.")
    return options | more


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise TypeError(f"Unknown option: {', '.join(unknown)}. The options are {', '.join(sorted(known))}.")
