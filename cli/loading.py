"""Find a checkpoint, and say what stands in the way before downloading or loading its weights."""

import sys
from pathlib import Path

import psutil
import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig

from ..configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from ..demo import CHECKPOINT
from ..modeling_nemotron_h_vl import NemotronH_Nano_VL_V2

CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
WORKING_MEMORY = 0.08  # beside the weights, as a share of them: 2.1 GB for the 12B model


def fetch(name: str) -> Path:
    """The folder of a checkpoint that fits in memory. Only data files are downloaded, never code."""
    folder = CHECKPOINT if name == "demo" else Path(name).expanduser()
    is_repo = not folder.is_dir()
    if is_repo:
        if folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") != 1:
            raise FileNotFoundError(f"--model {name} is not a folder, a repo id such as owner/name, or 'demo'.")
        folder = _download(name, ["config.json"])
    _check_memory(name, _read_config(folder))
    return _download(name, ["*.json", "*.jinja", "*.safetensors"]) if is_repo else folder


def load_model(folder: Path) -> NemotronH_Nano_VL_V2:
    print(f"Loading {folder}", file=sys.stderr, flush=True)
    # One GPU, unless the model needs more: layers on several take turns, which gains nothing.
    device_map = "sequential" if torch.cuda.is_available() else None
    model: NemotronH_Nano_VL_V2 = NemotronH_Nano_VL_V2.from_pretrained(folder, device_map=device_map)
    return model


def _download(repo_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns))
    except Exception as error:  # the HTTP library, and so the error's class, depends on the hub's release
        cause = " ".join(str(error).split())[:200]
        raise OSError(
            f"{repo_id} cannot be downloaded ({type(error).__name__}: {cause}).\n"
            "Check the name, the connection and the free disk space; a private or gated repo needs `hf auth login`. "
            "Or pass --model a folder that holds the checkpoint, or try the toy model with --model demo."
        ) from error


def _read_config(folder: Path) -> NemotronH_Nano_VL_V2_Config:
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no checkpoint: it has no config.json.")
    saved, _ = PreTrainedConfig.get_config_dict(folder)
    if saved.get("model_type") != NemotronH_Nano_VL_V2_Config.model_type:
        raise ValueError(f"{folder} holds a {saved.get('model_type')!r} model, not Nemotron Nano 2 VL.")
    return NemotronH_Nano_VL_V2_Config.from_dict(saved)


def _check_memory(name: str, config: NemotronH_Nano_VL_V2_Config) -> None:
    with torch.device("meta"):
        model = NemotronH_Nano_VL_V2._from_config(config)  # type: ignore[no-untyped-call]
    needed = model.get_memory_footprint() * (1 + WORKING_MEMORY)
    place, free = free_memory()
    if needed > free:
        raise MemoryError(
            f"{name} cannot fit in memory: it needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of {place} "
            "is free.\nUse a machine with more, or try the toy model with --model demo. From Python, "
            "from_pretrained(..., device_map='auto', offload_folder=FOLDER) runs it slowly from disk."
        )


def free_memory() -> tuple[str, int]:
    """Where the weights would go, and the bytes that are free there."""
    if torch.cuda.is_available():
        return "GPU memory", sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count()))
    limit = CGROUP_MEMORY_LIMIT.read_text().strip() if CGROUP_MEMORY_LIMIT.exists() else "max"  # of a container
    available = psutil.virtual_memory().available
    return "RAM", available if limit == "max" else min(available, int(limit))
