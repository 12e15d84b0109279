"""Devices, the memory that is free on them, and the memory that a model needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from nemotron_h_vl.ops.packed_torch import GROUP

CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
WORKING_MEMORY = 0.08  # beside the weights, as a share of their unquantised size: 2.1 GB for the 12B model
BYTES_PER_WEIGHT = {"FP8": 1, "NVFP4": 1 / 2 + 1 / GROUP}


class FreeMemory(NamedTuple):
    place: str
    size: int  # in bytes

    def __str__(self) -> str:
        return f"{gigabytes(self.size)} of {self.place} is free"


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def best_device() -> str:
    """As everywhere in this package, "cuda" stands for all the GPUs."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def check_device(device: str) -> None:
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if device not in present:
        raise ValueError(f"There is no device={device!r} here. This build of torch finds {', '.join(present)}.")


def free_memory(device: str) -> FreeMemory:
    if device == "cpu":
        return FreeMemory("RAM", _free_ram())
    if device == "mps":  # it shares the RAM, of which macOS lets it have only a part
        return FreeMemory("GPU memory", min(_free_ram(), torch.mps.recommended_max_memory()))
    gpus = range(torch.cuda.device_count()) if device == "cuda" else [torch.device(device).index]
    return FreeMemory("GPU memory", sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus))


def _free_ram() -> int:
    """psutil reports the machine's memory, of which a container may be allowed less."""
    available = psutil.virtual_memory().available
    if not CGROUP_MEMORY_LIMIT.exists():
        return available
    limit = CGROUP_MEMORY_LIMIT.read_text().strip()
    if limit == "max":
        return available
    return min(available, int(limit))


def footprint(model: nn.Module, dtype: torch.dtype, packed: Mapping[str, str]) -> Footprint:
    """Of an empty model, once it is loaded in `dtype`. `packed` gives the algorithm of each layer that stays packed."""
    plain = 0
    weights = 0.0
    for name, parameter in model.named_parameters():
        algorithm = packed.get(name.removesuffix(".weight"))
        plain += parameter.numel() * dtype.itemsize
        weights += parameter.numel() * (BYTES_PER_WEIGHT[algorithm] if algorithm else dtype.itemsize)
    return Footprint(int(weights), int(plain * WORKING_MEMORY))
