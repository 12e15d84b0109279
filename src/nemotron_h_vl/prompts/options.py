"""The options that a call of the processor takes, so that none is accepted and ignored."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from transformers.processing_utils import TextKwargs

from nemotron_h_vl.media.limits import LIMIT_NAMES
from nemotron_h_vl.prompts.foreign_options import FOREIGN_OPTIONS, Fixed, without_foreign

MEDIA_OPTIONS = {*LIMIT_NAMES, "fps", "num_frames", "video_metadata"}
TEXT_OPTIONS = set(TextKwargs.__annotations__) - FOREIGN_OPTIONS.keys()
OPTION_GROUPS = ("text_kwargs", "images_kwargs", "videos_kwargs", "audio_kwargs", "common_kwargs")


def media_options(processor: object) -> Collection[str]:
    """A processor that runs the first release's code does not list them."""
    options: Collection[str] = getattr(processor, "media_options", MEDIA_OPTIONS)
    return options


def flatten_options(given: dict[str, Any], known: Collection[str], foreign: Mapping[str, Fixed]) -> dict[str, Any]:
    """Options come flat, or in groups such as `images_kwargs={...}`."""
    options = {name: value for name, value in given.items() if name not in OPTION_GROUPS}
    for group in OPTION_GROUPS:
        options = _merge_options(options, given.get(group) or {})
    options = without_foreign(options, foreign)
    refuse_unknown(options, {*known, *TEXT_OPTIONS})
    return options


def split_template_keywords(
    keywords: dict[str, Any],
    processor_kwargs: dict[str, Any] | None,
    known: Collection[str],
    foreign: Mapping[str, Fixed],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The further keywords of `apply_chat_template` -> the processor's options, and the template's variables."""
    option_names = {*known, *TEXT_OPTIONS, *foreign, *OPTION_GROUPS}
    direct = {name: value for name, value in keywords.items() if name in option_names}
    variables = {name: value for name, value in keywords.items() if name not in option_names}
    options = flatten_options(_merge_options(direct, processor_kwargs or {}), known, foreign)
    return options, variables


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    unknown = sorted(set(names) - set(known))
    if unknown:
        raise TypeError(f"Unknown option: {', '.join(unknown)}. The options are {', '.join(sorted(known))}.")


def _merge_options(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    twice = sorted(options.keys() & more.keys())
    if twice:
        raise TypeError(f"{', '.join(twice)} was given twice, directly and in a group of options.")
    return options | more
