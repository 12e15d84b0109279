"""Write a checkpoint, or one with an adapter merged into it, as a folder that transformers and vLLM both load."""

import json
import math
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from safetensors import SafetensorError
from transformers import PreTrainedModel

from nemotron_h_vl.checkpoints.adapters import Adapter
from nemotron_h_vl.checkpoints.loading import WEIGHTS_FILE, WEIGHTS_INDEX, AnyCheckpoint, NanoCheckpoint
from nemotron_h_vl.checkpoints.staging import check_destination, is_taken, staged
from nemotron_h_vl.hf.remote_code import write_remote_code
from nemotron_h_vl.nano.configuration_nemotron_h_vl import PUBLISHED_PRUNING_RATE, NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.quantization.headers import read_headers
from nemotron_h_vl.quantization.modelopt import FLOATS
from nemotron_h_vl.radio.configuration_radio import VIT_SIZES

NOTICES = ("LICENSE*", "NOTICE*")
# What vLLM computes, whatever the language model's config says.
FIXED_IN_VLLM = {"mlp_hidden_act": "relu2", "attention_bias": False, "time_step_limit": [0, math.inf]}
# Settings of the image processor, and the keys of the model's config that vLLM reads instead.
CONFIG_KEYS_IN_VLLM = {
    "image_size": "force_image_size",
    "use_thumbnail": "use_thumbnail",
    "norm_mean": "norm_mean",
    "norm_std": "norm_std",
}


def export_checkpoint(
    source: AnyCheckpoint,
    destination: Path,
    *,
    adapter: Adapter | None = None,
    for_vllm: bool = False,
    overwrite: bool = False,
) -> None:
    """The folder appears whole or not at all. Weights are copied, and loaded only to merge an adapter."""
    inputs = [source.folder, adapter.folder] if adapter else [source.folder]
    check_destination(destination, overwrite, *inputs)
    _check_replaceable(destination)

    processor = adapter.load_processor() if adapter else None
    if processor is None:
        processor = source.load_processor()
    if isinstance(source, NanoCheckpoint):
        nano_processor = cast(NemotronNanoVLV2Processor, processor)
        if for_vllm or nano_processor.for_vllm or source.config.for_vllm:
            _behave_as_vllm(source.config, nano_processor)
            _warn_of_differences(source.config, nano_processor)
    elif for_vllm:
        raise ValueError("--for-vllm is for Nemotron Nano 2 VL. Parse behaves the same in vLLM: leave it out.")
    source.config.architectures = [source.model_class.__name__]

    with staged(destination, overwrite) as folder:
        if adapter:
            adapter.merge_into(source).save_pretrained(folder)
        else:
            _copy_model(source, folder)
        processor.save_pretrained(folder)
        _copy_notices(source, folder)


def _check_replaceable(destination: Path) -> None:
    if Path.cwd().is_relative_to(destination.resolve()):
        raise ValueError(f"{destination} holds the working directory, so it cannot be replaced. Choose another place.")
    is_checkpoint = (destination / "config.json").is_file() and any(destination.glob("model*.safetensors"))
    if is_taken(destination) and not is_checkpoint:
        raise FileExistsError(f"{destination} is not a checkpoint, and --overwrite replaces nothing else.")


def _behave_as_vllm(config: NemotronH_Nano_VL_V2_Config, processor: NemotronNanoVLV2Processor) -> None:
    """The switch also sets vLLM's pruning rate. Any rate but the published one was somebody's choice, and is kept."""
    rate = config.video_pruning_rate
    config.for_vllm = True
    processor.for_vllm = True
    if rate != PUBLISHED_PRUNING_RATE:
        config.video_pruning_rate = rate


def _warn_of_differences(config: NemotronH_Nano_VL_V2_Config, processor: NemotronNanoVLV2Processor) -> None:
    vision = config.vision_config
    if VIT_SIZES.get(vision.args.get("model", "")) != vision.sizes:
        known = ", ".join(VIT_SIZES)
        warnings.warn(f"vLLM cannot serve this vision encoder: it knows only the sizes of {known}.", stacklevel=2)
    for name, fixed in FIXED_IN_VLLM.items():
        _warn_if_different(name, getattr(config.llm_config, name), fixed)
    for name, key in CONFIG_KEYS_IN_VLLM.items():
        _warn_if_different(name, getattr(processor.image_processor, name), getattr(config, key))


def _warn_if_different(name: str, here: object, in_vllm: object) -> None:
    if here != in_vllm:
        warnings.warn(f"{name} is {here!r} here, but vLLM will use {in_vllm!r}.", stacklevel=2)


def _copy_model(source: AnyCheckpoint, folder: Path) -> None:
    """The weights' files byte for byte, beside what `save_pretrained` would write."""
    source.fetch("*.safetensors")
    model = source.empty_model()
    weight_files = _weight_files(source.folder)
    _check_tensors(model, weight_files, source.name)
    source.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    write_remote_code(type(model), folder)
    _copy(weight_files, folder)
    for name in ("generation_config.json", "hf_quant_config.json"):
        if (source.folder / name).exists():
            _copy([source.folder / name], folder)


def _weight_files(folder: Path) -> list[Path]:
    """One file, or the index and its shards."""
    whole = folder / WEIGHTS_FILE
    index = folder / WEIGHTS_INDEX
    if whole.exists() or not index.exists():
        return [whole]
    weight_map = json.loads(index.read_bytes())["weight_map"]
    shards = [folder / name for name in sorted(set(weight_map.values()))]
    return [index, *shards]


def _check_tensors(model: PreTrainedModel, files: list[Path], name: str) -> None:
    """From the files' headers. vLLM would serve a checkpoint that lacks tensors, and not say so."""
    expected = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    stored = _stored_tensors(files)
    missing = expected.keys() - model.all_tied_weights_keys.keys() - stored.keys()
    if missing:
        raise ValueError(f"The checkpoint {name} is missing {len(missing)} tensor(s), such as {min(missing)}.")
    for key, (dtype, shape) in stored.items():
        is_plain_matrix = dtype in FLOATS and len(shape) > 1  # a packed one has a shape of its own
        if is_plain_matrix and key in expected and math.prod(shape) != math.prod(expected[key]):
            raise ValueError(f"In {name}, {key} has the shape {shape}, and config.json makes it {expected[key]}.")


def _stored_tensors(files: list[Path]) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape."""
    stored: dict[str, tuple[str, list[int]]] = {}
    for path in files:
        if path.name == WEIGHTS_INDEX:
            continue
        try:
            stored |= read_headers([str(path)])
        except (FileNotFoundError, SafetensorError) as error:
            raise ValueError(f"Cannot read {path} ({error}). The download may be incomplete.") from error
    return stored


def _copy_notices(source: AnyCheckpoint, folder: Path) -> None:
    source.fetch(*NOTICES)
    for pattern in NOTICES:
        files = [path for path in source.folder.glob(pattern) if path.is_file()]
        _copy(files, folder)


def _copy(files: Iterable[Path], folder: Path) -> None:
    for path in files:
        shutil.copyfile(path, folder / path.name)
