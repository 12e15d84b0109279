"""The names that the processor takes, so that no option is accepted and ignored."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from transformers.processing_utils import TextKwargs

from nemotron_h_vl.hf.processors import is_from_pipeline
from nemotron_h_vl.media.limits import LIMIT_NAMES

# The outputs that list media in order, so that a longer history or a further row only appends to them.
MEDIA_KEYS = ("pixel_values", "num_patches", "pixel_values_videos", "video_num_frames")
MEDIA_OPTIONS = {*LIMIT_NAMES, "fps", "num_frames", "video_metadata"}
TEXT_OPTIONS = set(TextKwargs.__annotations__) - {
    *("return_mm_token_type_ids", "return_text_replacement_offsets", "sanitize_control_tokens"),
    *("is_split_into_words", "return_overflowing_tokens"),
}
OPTION_GROUPS = ("text_kwargs", "images_kwargs", "videos_kwargs", "common_kwargs")
LOAD_OPTIONS = {
    *("image_processor", "tokenizer", "chat_template", "config", "return_unused_kwargs"),
    *("cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    *("trust_remote_code", "use_fast", "backend", "fix_mistral_regex", "model_max_length", "add_bos_token"),
    *("padding_side", "truncation_side", "bos_token", "eos_token", "pad_token", "unk_token"),
    # The model's options, which scripts often pass to every from_pretrained alike.
    *("dtype", "torch_dtype", "device_map"),
}


def load_with_settings(
    load: Callable[..., Any],
    name: Any,
    options: dict[str, Any],
    settings: type,
    auto_map: dict[str, str],
    template: str | None,
) -> Any:
    """A processor's `from_pretrained`. `settings` lists the options that are attributes of its image processor.

    `template` replaces that of a checkpoint whose `auto_map` is not the given one, which is to say not ours.
    """
    if not is_from_pipeline(options):  # a pipeline passes on every option of the model
        refuse_unknown(
            (name for name in options if not name.startswith("_")), {*LOAD_OPTIONS, *settings.__annotations__}
        )
    given = {name: options.pop(name) for name in settings.__annotations__ if name in options}
    loaded = load(name, **options)
    processor = loaded[0] if isinstance(loaded, tuple) else loaded
    for setting, value in given.items():
        if value is not None:
            setattr(processor.image_processor, setting, value)
    named = getattr(processor.image_processor, "auto_map", {}).get("AutoProcessor", "")
    if not named.endswith(auto_map["AutoProcessor"]) and not options.get("chat_template"):
        processor.chat_template = processor.tokenizer.chat_template = template or processor.chat_template
    if "padding_side" not in processor.tokenizer.init_kwargs:
        processor.tokenizer.padding_side = "left"  # either side is right, but generate warns about the other
    return loaded


def flatten_options(given: dict[str, Any], media_options: Collection[str] = MEDIA_OPTIONS) -> dict[str, Any]:
    """Options come flat, or in groups such as `images_kwargs={...}`."""
    options = {name: value for name, value in given.items() if name not in OPTION_GROUPS}
    for group in OPTION_GROUPS:
        options = merge_options(options, given.get(group) or {})
    refuse_unknown(options, {*media_options, *TEXT_OPTIONS})
    return options


def merge_options(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    if twice := sorted(options.keys() & more.keys()):
        raise TypeError(f"{', '.join(twice)} was given twice, directly and in a group of options.")
    return options | more


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise TypeError(f"Unknown option: {', '.join(unknown)}. The options are {', '.join(sorted(known))}.")
