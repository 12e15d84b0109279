"""`nemotron-h-vl export`: a checkpoint, or one with an adapter -> a folder that transformers and vLLM both load."""

import json
import math
import shutil
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from nemotron_h_vl.cli.adapters import Adapter
from nemotron_h_vl.cli.loading import Checkpoint, NanoCheckpoint, open_checkpoint
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.staging import check_destination, is_taken, staged
from nemotron_h_vl.hf.remote_code import write_remote_code
from nemotron_h_vl.nano.configuration_nemotron_h_vl import PUBLISHED_PRUNING_RATE
from nemotron_h_vl.quantization.loading import read_headers
from nemotron_h_vl.quantization.modelopt import FLOATS
from nemotron_h_vl.radio.configuration_radio import VIT_SIZES

INDEX = "model.safetensors.index.json"
NOTICES = ("LICENSE*", "NOTICE*")
# What vLLM computes, whatever the config says.
FIXED_IN_VLLM = {"mlp_hidden_act": "relu2", "attention_bias": False, "time_step_limit": [0, math.inf]}
# vLLM takes these from the model's config, where the processor here has its own.
CONFIG_NAMES = {"image_size": "force_image_size"} | {name: name for name in ("use_thumbnail", "norm_mean", "norm_std")}


def run(args: Namespace, options: dict[str, Any]) -> None:
    destination: Path = args.destination.expanduser()
    source = open_checkpoint(args.source, "SOURCE")
    adapter = Adapter(args.adapter) if args.adapter else None
    check_destination(destination, args.overwrite, source.folder, *([adapter.folder] if adapter else []))
    _check_replaceable(destination)

    processor = (adapter and adapter.load_processor()) or source.load_processor()
    if not isinstance(source, NanoCheckpoint):
        if args.for_vllm:
            raise ValueError("--for-vllm is for Nemotron Nano 2 VL. Parse behaves the same in vLLM: leave it out.")
    elif args.for_vllm or processor.for_vllm or source.config.for_vllm:
        rate = source.config.video_pruning_rate
        source.config.for_vllm = processor.for_vllm = True
        if rate != PUBLISHED_PRUNING_RATE:  # somebody chose it
            source.config.video_pruning_rate = rate
        _warn_of_differences(source.config, processor.image_processor)
    source.config.architectures = [source.model_class.__name__]

    with staged(destination, args.overwrite) as folder:
        if adapter:
            adapter.merge_into(source).save_pretrained(folder)
        else:
            _copy_model(source, folder)
        processor.save_pretrained(folder)
        source.fetch(*NOTICES)
        _copy([path for pattern in NOTICES for path in source.folder.glob(pattern) if path.is_file()], folder)
    report(f"Wrote {destination}")


def _check_replaceable(destination: Path) -> None:
    if Path.cwd().is_relative_to(destination.resolve()):
        raise ValueError(f"{destination} holds the working directory, so it cannot be replaced. Choose another place.")
    is_checkpoint = (destination / "config.json").is_file() and any(destination.glob("model*.safetensors"))
    if is_taken(destination) and not is_checkpoint:
        raise FileExistsError(f"{destination} is not a checkpoint, and --overwrite replaces nothing else.")


def _copy_model(source: Checkpoint, folder: Path) -> None:
    """The weights' files byte for byte, beside what `save_pretrained` would write."""
    source.fetch("*.safetensors")
    model, weights = source.empty_model(), _weight_files(source.folder)
    _check_tensors(model, [path for path in weights if path.name != INDEX], source.name)
    source.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    write_remote_code(type(model), folder)
    settings = (source.folder / name for name in ("generation_config.json", "hf_quant_config.json"))
    _copy([*weights, *filter(Path.exists, settings)], folder)


def _weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [whole]
    shards = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    return [folder / name for name in (INDEX, *sorted(shards))]


def _check_tensors(model: Any, files: list[Path], name: str) -> None:
    """From the files' headers. vLLM would serve a checkpoint that lacks tensors, and not say so."""
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    stored: dict[str, tuple[str, list[int]]] = {}
    for path in files:
        try:
            stored |= read_headers([str(path)])
        except (FileNotFoundError, SafetensorError) as error:
            raise ValueError(f"Cannot read {path} ({error}). The download may be incomplete.") from error
    if missing := shapes.keys() - model.all_tied_weights_keys.keys() - stored.keys():
        raise ValueError(f"The checkpoint {name} is missing {len(missing)} tensor(s), such as {min(missing)}.")
    for key, (dtype, shape) in stored.items():
        if dtype in FLOATS and len(shape) > 1 and math.prod(shape) != math.prod(shapes.get(key, shape)):
            raise ValueError(f"In {name}, {key} has the shape {shape}, and config.json makes it {shapes[key]}.")


def _copy(files: list[Path], folder: Path) -> None:
    for path in files:
        shutil.copyfile(path, folder / path.name)


def _warn_of_differences(config: Any, images: Any) -> None:
    tower, language = config.vision_config, config.llm_config
    if VIT_SIZES.get(tower.args.get("model")) != tower.sizes:
        warnings.warn(f"vLLM cannot serve this tower: it knows only the sizes of {', '.join(VIT_SIZES)}.", stacklevel=2)
    pairs = {name: (getattr(language, name), fixed) for name, fixed in FIXED_IN_VLLM.items()}
    pairs |= {name: (getattr(images, name), getattr(config, key)) for name, key in CONFIG_NAMES.items()}
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            warnings.warn(f"{name} is {ours!r} here, but vLLM will use {theirs!r}.", stacklevel=2)
