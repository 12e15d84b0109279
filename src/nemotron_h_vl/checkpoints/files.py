"""Read a checkpoint's config, processor and tensors, and name the file at fault if that fails."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoProcessor, GenerationConfig, PreTrainedConfig, ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from nemotron_h_vl.checkpoints.checks import blaming, check_values
from nemotron_h_vl.checkpoints.finding import MODEL_SETTINGS, PROCESSOR_SETTINGS, Source
from nemotron_h_vl.quantization.headers import read_json

# Settings whose wrong type would show only in the middle of a run, or in words that do not name them.
GENERATION_VALUES = {
    **dict.fromkeys(("bos_token_id", "pad_token_id", "max_new_tokens"), int | None),
    **dict.fromkeys(("repetition_penalty", "temperature", "top_p"), float | None),
    "eos_token_id": int | list[int] | None,
}
IMAGE_VALUES = {
    **dict.fromkeys(("image_size", "patch_size", "max_num_tiles"), int),
    **dict.fromkeys(("norm_mean", "norm_std", "image_mean", "image_std"), Sequence[float] | None),
    "downsample_ratio": float,
    "use_thumbnail": bool,
}
IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")


def load_processor(folder: Path, loader: Any = AutoProcessor) -> ProcessorMixin:
    for choices in (["tokenizer.json"], ["tokenizer_config.json"], IMAGE_SETTINGS):
        if not any((folder / name).exists() for name in choices):
            raise FileNotFoundError(f"{folder} has no {choices[0]}. Fetch it again, or save the processor there too.")
    for path in filter(Path.exists, (folder / name for name in IMAGE_SETTINGS)):
        saved = read_json(path)
        with blaming(str(path)):
            check_values(IMAGE_VALUES, saved.get("image_processor", saved))
    try:
        with blaming(f"The tokenizer or the processor in {folder}"):
            processor: ProcessorMixin = loader.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        _check_json(folder, PROCESSOR_SETTINGS)  # to name the file; not beforehand, as a tokenizer takes long to parse
        raise
    if isinstance(processor.chat_template, str):
        with blaming(f"The chat template in {folder} (chat_template.jinja)"):
            render_jinja_template([], chat_template=processor.chat_template)  # which compiles it
    return processor


def map_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """These take no memory of their own until they are written to, which leaves the files as they are."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        tensors |= load_file(path)
    return tensors


def read_config(source: Source) -> dict[str, Any]:
    if not source.find("config.json"):
        message = f"{source.folder} holds no checkpoint: it has no config.json."
        if source.find("adapter_config.json"):
            message += (
                f" It holds an adapter: merge that with `nemotron-h-vl export MODEL merged --adapter {source.name}`."
            )
        raise FileNotFoundError(message)
    _check_json(source.folder, MODEL_SETTINGS)  # transformers would pass over a damaged generation_config.json
    if source.find("generation_config.json"):
        with blaming(str(source.folder / "generation_config.json")):
            check_values(GENERATION_VALUES, read_json(source.folder / "generation_config.json"))
            GenerationConfig.from_pretrained(source.folder)
    config, _ = PreTrainedConfig.get_config_dict(source.folder)
    return config


def _check_json(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            read_json(folder / name)
