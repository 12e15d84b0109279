"""Write a checkpoint as a folder that transformers and vLLM both load: as it is, with an adapter, or quantised."""

import json
import math
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from tqdm import tqdm
from transformers import ProcessorMixin

from nemotron_h_vl.checkpoints.adapters import Adapter, check_vocabulary
from nemotron_h_vl.checkpoints.checks import check_processor
from nemotron_h_vl.checkpoints.destination import check_folder, staged_checkpoint
from nemotron_h_vl.checkpoints.files import map_tensors
from nemotron_h_vl.checkpoints.finding import WEIGHTS_FILE, WEIGHTS_INDEX, DownloadError
from nemotron_h_vl.checkpoints.loading import AnyCheckpoint, ParseCheckpoint
from nemotron_h_vl.checkpoints.memory import gigabytes
from nemotron_h_vl.checkpoints.packing import NamedTensor, describe, pack, projections
from nemotron_h_vl.checkpoints.shards import write_shards
from nemotron_h_vl.hf.remote_code import write_remote_code
from nemotron_h_vl.multimodal.configuration_multimodal import MultimodalConfig
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.quantization.modelopt import ALGORITHMS, SETTINGS_FILE
from nemotron_h_vl.radio.configuration_radio import VIT_SIZES

# Licences, notices, and the four parts of NVIDIA's model cards that have files of their own.
NOTICES = (
    "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "*[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "COPYING*",
    "bias.md",
    "explainability.md",
    "privacy.md",
    "safety.md",
)
# What vLLM computes, whatever the language model's config says.
FIXED_IN_VLLM = {"mlp_hidden_act": "relu2", "attention_bias": False, "time_step_limit": [0, math.inf]}
NO_TIME_STEP_LIMIT = [0, 1e30]  # as Omni's config writes it


def export_checkpoint(
    checkpoint: AnyCheckpoint,
    destination: Path,
    *,
    adapter: Adapter | None = None,
    quantize: str | None = None,
    for_vllm: bool = False,
    overwrite: bool = False,
) -> None:
    """The checkpoint appears whole or not at all. `quantize` is "fp8" or "nvfp4". The model is never in memory."""
    inputs = [checkpoint.folder, adapter.folder] if adapter else [checkpoint.folder]
    check_folder(destination, overwrite, *inputs)
    algorithm = _algorithm(checkpoint, quantize) if quantize else None
    if adapter and checkpoint.is_quantized():
        raise ValueError(
            f"{checkpoint.name} is quantised, and rounding its weights again would undo most of an adapter's small "
            "changes. Merge it into the BF16 checkpoint, with quantize='fp8' or quantize='nvfp4'."
        )
    processor = _prepare_processor(checkpoint, adapter, for_vllm)
    files = checkpoint.fetch_weights()
    merged = adapter.merge_into(checkpoint, files) if adapter else None
    check_vocabulary(checkpoint, processor, adapter)
    checkpoint.config.architectures = [checkpoint.model_class.__name__]

    with staged_checkpoint(destination, overwrite) as folder:
        _check_space(folder, destination, _size_of_weights(checkpoint, files, algorithm))
        if merged or algorithm:
            _write_weights(checkpoint, merged or _in_order(checkpoint, files), algorithm, folder)
        else:
            _copy_weights(checkpoint, files, folder)
        _write_settings(checkpoint, algorithm, folder)
        processor.save_pretrained(folder)
        _copy_notices(checkpoint, folder)


def _algorithm(checkpoint: AnyCheckpoint, quantize: str) -> str:
    if quantize.upper() not in ALGORITHMS:
        raise ValueError(f"quantize must be 'fp8' or 'nvfp4', not {quantize!r}.")
    if isinstance(checkpoint, ParseCheckpoint):
        raise ValueError(f"Parse loads no packed weights. For Parse, leave out quantize={quantize!r}.")
    if checkpoint.is_quantized():
        raise ValueError(
            f"{checkpoint.name} is quantised already. Use the BF16 weights, or leave out quantize={quantize!r}."
        )
    return quantize.upper()


def _prepare_processor(checkpoint: AnyCheckpoint, adapter: Adapter | None, for_vllm: bool) -> ProcessorMixin:
    processor = adapter.load_processor(checkpoint) if adapter else checkpoint.load_processor()
    if isinstance(checkpoint, ParseCheckpoint):
        if for_vllm:
            raise ValueError("for_vllm=True is for Nemotron Nano 2 VL. Parse behaves the same in vLLM: leave it out.")
        return processor
    chat_processor = cast(MultimodalProcessor, processor)
    check_processor(chat_processor, checkpoint.config, adapter.name if adapter else checkpoint.name)
    if for_vllm or chat_processor.for_vllm or checkpoint.config.for_vllm:
        _behave_as_vllm(checkpoint.config, chat_processor)
        _warn_of_differences(checkpoint.config, chat_processor)
    return processor


def _behave_as_vllm(config: MultimodalConfig, processor: MultimodalProcessor) -> None:
    """The switch also sets vLLM's pruning rate. Any rate but the published one was somebody's choice, and is kept."""
    rate = config.video_pruning_rate
    config.for_vllm = True
    processor.for_vllm = True
    if rate != config.published_pruning_rate:
        config.video_pruning_rate = rate


def _warn_of_differences(config: MultimodalConfig, processor: MultimodalProcessor) -> None:
    vision = config.vision_config
    if VIT_SIZES.get(vision.args.get("model", "")) != vision.sizes:
        known = ", ".join(VIT_SIZES)
        warnings.warn(f"vLLM cannot serve this vision encoder: it knows only the sizes of {known}.", stacklevel=2)
    for name, fixed in FIXED_IN_VLLM.items():
        here = getattr(config.llm_config, name)
        _warn_if_different(name, fixed if here == NO_TIME_STEP_LIMIT else here, fixed)
    for name, in_vllm in config.image_settings_in_vllm().items():
        _warn_if_different(name, getattr(processor.image_processor, name), in_vllm)


def _warn_if_different(name: str, here: object, in_vllm: object) -> None:
    if here != in_vllm:
        warnings.warn(f"{name} is {here!r} here, but vLLM will use {in_vllm!r}.", stacklevel=2)


def _size_of_weights(checkpoint: AnyCheckpoint, files: list[Path], algorithm: str | None) -> int:
    if algorithm is None:
        return sum(path.stat().st_size for path in files)
    return checkpoint.packed_footprint(algorithm).weights


def _check_space(folder: Path, destination: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(
            f"The disk is too full for {destination}: the weights take {gigabytes(needed)}, and {gigabytes(free)} is "
            "free. Free some space, or write elsewhere."
        )


def _in_order(checkpoint: AnyCheckpoint, files: list[Path]) -> Iterator[NamedTensor]:
    tensors = map_tensors(files)
    for name in checkpoint.empty_model().state_dict():
        yield name, tensors[name]


def _write_weights(
    checkpoint: AnyCheckpoint, tensors: Iterable[NamedTensor], algorithm: str | None, folder: Path
) -> None:
    model = checkpoint.empty_model()
    count = len(model.state_dict()) - len(model.all_tied_weights_keys)
    with tqdm(tensors, "Writing", count, unit="tensor", delay=1, leave=False) as counted:
        write_shards(pack(counted, set(projections(model)), algorithm) if algorithm else counted, folder)


def _copy_weights(checkpoint: AnyCheckpoint, files: list[Path], folder: Path) -> None:
    """Byte for byte."""
    if any(path.parent != checkpoint.folder for path in files):
        raise ValueError(f"{checkpoint.folder / WEIGHTS_INDEX} names shards in another folder. Move them beside it.")
    _copy(files, folder)
    if files[0].name != WEIGHTS_FILE:
        _copy([checkpoint.folder / WEIGHTS_INDEX], folder)


def _write_settings(checkpoint: AnyCheckpoint, algorithm: str | None, folder: Path) -> None:
    """All else that the model's `save_pretrained` would write."""
    model = checkpoint.empty_model()
    if algorithm:
        checkpoint.config.quantization_config, beside = describe(algorithm, model)
        (folder / SETTINGS_FILE).write_text(json.dumps(beside, indent=2) + "\n", encoding="utf-8")
    checkpoint.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    write_remote_code(type(model), folder)
    _copy(filter(None, map(checkpoint.source.find, ["generation_config.json", SETTINGS_FILE])), folder)


def _copy_notices(checkpoint: AnyCheckpoint, folder: Path) -> None:
    """`from_pretrained` does not fetch them, so offline they may not be there."""
    try:
        checkpoint.source.fetch(*NOTICES, top_level_only=True)
    except DownloadError:
        warnings.warn(
            f"Not all the licence and notice files of {checkpoint.name} could be downloaded. Add them before you share "
            "the export.",
            stacklevel=2,
        )
    for pattern in NOTICES:
        _copy([path for path in checkpoint.folder.glob(pattern) if path.is_file() and path.suffix != ".py"], folder)


def _copy(files: Iterable[Path], folder: Path) -> None:
    for path in files:
        shutil.copyfile(path, folder / path.name)
