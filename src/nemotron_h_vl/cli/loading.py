"""Find a checkpoint, and say what stands in the way before downloading or loading its weights."""

import json
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoProcessor, PreTrainedConfig

from nemotron_h_vl.checkpoints.registration import register
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.demo import CHECKPOINT
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM
from nemotron_h_vl.quantization.loading import tensor_names
from nemotron_h_vl.quantization.modelopt import (
    declared_algorithm,
    find_scales,
    is_another_library,
    make_room,
    read_settings,
)

VISION_PARTS = ("vision_model.", "mlp1.")
CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
WORKING_MEMORY = 0.08  # beside the weights, as a share of their unquantised size: 2.1 GB for the 12B model


class Checkpoint:
    """What `--model` names. Only data files are downloaded, never code, and the weights only once they are needed."""

    title: ClassVar[str]
    model_class: ClassVar[Any]
    if_too_large = "Use a machine with more."

    def __init__(self, name: str, argument: str = "--model") -> None:
        register()
        self.name, self.argument = name, argument
        self.fetch()
        saved, config_class = _read_config(self.folder), self.model_class.config_class
        if saved.get("model_type") != config_class.model_type:
            raise ValueError(f"{self.folder} holds a {saved.get('model_type')!r} model, not {self.title}.")
        self.config = config_class.from_dict(saved)

    def fetch(self, *patterns: str) -> None:
        """Make sure that the settings, and the files that match these patterns, are in `folder`."""
        self.folder = _find_checkpoint(self.name, self.argument, *patterns)

    def is_quantized(self) -> bool:
        files = {path.name: path for path in self.folder.iterdir()}
        declared = getattr(self.config, "quantization_config", None) or "hf_quant_config.json" in files
        return bool(declared or find_scales(tensor_names(files.get)))

    def check_memory(self) -> None:
        needed = self._weight_bytes() + self.empty_model().get_memory_footprint() * WORKING_MEMORY
        place, free = free_memory()
        if needed > free:
            raise MemoryError(
                f"{self.name} cannot fit in memory: it needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of "
                f"{place} is free.\n{self.if_too_large}"
            )

    def load_processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def load_model(self, dtype: str | None = None) -> Any:
        self.fetch("*.safetensors")
        report(f"Loading {self.folder}")
        # One GPU, unless the model needs more: layers on several take turns, which gains nothing.
        device_map = "sequential" if torch.cuda.is_available() else None
        return self.model_class.from_pretrained(
            self.folder, config=self.config, device_map=device_map, dtype=dtype or "auto"
        )

    def _weight_bytes(self) -> int:
        return int(self.empty_model().get_memory_footprint())

    def empty_model(self) -> Any:
        with torch.device("meta"):
            return self.model_class._from_config(self.config)


class NanoCheckpoint(Checkpoint):
    title, model_class = "Nemotron Nano 2 VL", NemotronH_Nano_VL_V2
    if_too_large = (
        "Use a machine with more, or try the toy model with --model demo. From Python, "
        "from_pretrained(..., device_map='auto', offload_folder=FOLDER) runs it slowly from disk."
    )

    def load_vision(self) -> NemotronH_Nano_VL_V2:
        """A model with only its tower and projector, which are 6% of the 12B model's weights."""
        files, index = ["model.safetensors"], self.folder / "model.safetensors.index.json"
        if index.exists():
            places = json.loads(index.read_text())["weight_map"]
            files = sorted({file for name, file in places.items() if name.startswith(VISION_PARTS)})
        self.fetch(*files)
        report(f"Loading {self.folder}")
        model = self.empty_model().eval()
        tensors: dict[str, torch.Tensor] = {}
        for path in files:
            with safe_open(self.folder / path, "pt", "cuda" if torch.cuda.is_available() else "cpu") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys() if name.startswith(VISION_PARTS)}  # noqa: SIM118
        absent = model.load_state_dict(tensors, strict=False, assign=True).missing_keys
        if missing := [name for name in absent if name.startswith(VISION_PARTS)]:
            raise ValueError(f"The checkpoint {self.name} is missing {missing[0]}. Its download may be incomplete.")
        return model  # type: ignore[no-any-return]

    def _weight_bytes(self) -> int:
        """What the weights take in memory, where packed ones stay packed. The files may not be here yet."""
        model, declared = self.empty_model(), getattr(self.config, "quantization_config", None)
        files = {path.name: path for path in self.folder.iterdir()}
        if is_another_library(declared):
            stored = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            return stored or int(model.get_memory_footprint())
        algorithm = declared_algorithm(declared, read_settings(files.get("hf_quant_config.json")))
        names = tensor_names(files.get)
        if algorithm and not names:  # the published exports pack every projection of the language layers
            scale = "weight_scale_2" if algorithm == "NVFP4" else "weight_scale"
            names = [f"{name}.{scale}" for name, _ in model.named_modules() if name.endswith("_proj")]
        make_room(model, find_scales(names))
        return int(model.get_memory_footprint())


class ParseCheckpoint(Checkpoint):
    title, model_class = "Nemotron 3.5 Parse", RadioMBartPrefixForCausalLM

    def load_model(self, dtype: str | None = None) -> Any:
        """By default as stored, in float32, on a CPU; and on a GPU as the config says, which is bfloat16."""
        return super().load_model(dtype or (None if torch.cuda.is_available() else "float32"))

    def _weight_bytes(self) -> int:
        return int(self.empty_model().float().get_memory_footprint())


def open_checkpoint(name: str, argument: str) -> Checkpoint:
    """Of either kind."""
    is_parse = _read_config(_find_checkpoint(name, argument)).get("model_type") == NemotronParseConfig.model_type
    return (ParseCheckpoint if is_parse else NanoCheckpoint)(name, argument)


def _find_checkpoint(name: str, argument: str, *patterns: str) -> Path:
    return CHECKPOINT if name == "demo" else find_folder(name, argument, ["*.json", "*.jinja", *patterns])


def find_folder(name: str, argument: str, patterns: list[str]) -> Path:
    """The folder that a command's `argument` names. Of a repo, the files that match `patterns` are downloaded."""
    folder, takes_demo = Path(name).expanduser(), argument == "--model"
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") != 1:
        kinds = "a folder, a repo id such as owner/name, or 'demo'" if takes_demo else "a folder or a repo id"
        raise FileNotFoundError(f"{argument} {name} is not {kinds}.")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the HTTP library, and so the error's class, depends on the hub's release
        cause = " ".join(str(error).split())[:200]
        toy = ", or try the toy model with --model demo" if takes_demo else ""
        raise OSError(
            f"{name} cannot be downloaded ({type(error).__name__}: {cause}).\n"
            "Check the name, the connection and the free disk space; a private or gated repo needs `hf auth login`. "
            f"Or pass {argument} a folder that holds the files{toy}."
        ) from error


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        merge = f" It holds an adapter: merge that with `nemotron-h-vl export MODEL merged --adapter {folder}`."
        advice = merge if (folder / "adapter_config.json").is_file() else ""
        raise FileNotFoundError(f"{folder} holds no checkpoint: it has no config.json.{advice}")
    return PreTrainedConfig.get_config_dict(folder)[0]


def free_memory() -> tuple[str, int]:
    """Where the weights would go, and the bytes that are free there."""
    if torch.cuda.is_available():
        return "GPU memory", sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count()))
    limit = CGROUP_MEMORY_LIMIT.read_text().strip() if CGROUP_MEMORY_LIMIT.exists() else "max"  # of a container
    available = psutil.virtual_memory().available
    return "RAM", available if limit == "max" else min(available, int(limit))
