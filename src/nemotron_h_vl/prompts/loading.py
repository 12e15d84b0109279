"""What the `from_pretrained` of every processor here adds to transformers' own."""

import hashlib
import os
from collections.abc import Callable
from typing import Any

from transformers import ProcessorMixin

from nemotron_h_vl.hf.processors import is_from_pipeline
from nemotron_h_vl.prompts.options import refuse_unknown

PART_OPTIONS = {"image_processor", "tokenizer", "chat_template", "config", "return_unused_kwargs"}
HUB_OPTIONS = {
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
}
TOKENIZER_OPTIONS = {
    "add_bos_token",
    "backend",
    "bos_token",
    "eos_token",
    "fix_mistral_regex",
    "model_max_length",
    "pad_token",
    "padding_side",
    "truncation_side",
    "unk_token",
    "use_fast",
}
MODEL_OPTIONS = {"dtype", "torch_dtype", "device_map"}  # scripts often pass them to every from_pretrained alike
LOAD_OPTIONS = PART_OPTIONS | HUB_OPTIONS | TOKENIZER_OPTIONS | MODEL_OPTIONS
# The SHA-256 of each template that a release of this project saved, and that a later one has corrected.
SUPERSEDED_TEMPLATES = {"372d9acc3f5722b1ede16fac8770bf093e9d664316ca92a0b3cdd93e023fddb1"}


def load_with_settings(
    load: Callable[..., Any],
    checkpoint: str | os.PathLike[str],
    options: dict[str, Any],
    settings: type,
    auto_map: dict[str, str],
    template: str | None,
) -> Any:
    """Returns what `load` does: the processor, in a tuple with the unused options if those were asked for.

    `settings` is a `TypedDict` of the options that are attributes of the image processor. `template` replaces the chat
    template of a checkpoint that does not have this `auto_map`, and so was not saved by this code. It also replaces
    its own earlier versions.
    """
    setting_names = list(settings.__annotations__)
    if not is_from_pipeline(options):  # a pipeline passes on every option of the model
        public_options = [name for name in options if not name.startswith("_")]
        refuse_unknown(public_options, {*LOAD_OPTIONS, *setting_names})
    given_settings = {name: options.pop(name, None) for name in setting_names}

    loaded = load(checkpoint, **options)
    processor = loaded[0] if isinstance(loaded, tuple) else loaded
    for name, value in given_settings.items():
        if value is not None:
            setattr(processor.image_processor, name, value)
    is_replaceable = not was_saved_with(processor, auto_map) or _is_superseded(processor.chat_template)
    if is_replaceable and not options.get("chat_template"):
        processor.chat_template = template or processor.chat_template
        processor.tokenizer.chat_template = processor.chat_template
    if "padding_side" not in processor.tokenizer.init_kwargs:
        processor.tokenizer.padding_side = "left"  # either side is right, but generate warns about the other
    if is_from_pipeline(options):
        processor.tokenizer.response_template = None  # with one, a pipeline raises on a malformed tool call
    return loaded


def _is_superseded(template: object) -> bool:
    return isinstance(template, str) and hashlib.sha256(template.encode()).hexdigest() in SUPERSEDED_TEMPLATES


def was_saved_with(processor: ProcessorMixin, auto_map: dict[str, str]) -> bool:
    saved_map: dict[str, str] = getattr(processor.image_processor, "auto_map", {})
    return saved_map.get("AutoProcessor", "").endswith(auto_map["AutoProcessor"])
