"""The hardware's name, a timer and peak memory."""

import multiprocessing
import platform
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
import transformers

CPU = torch.device("cpu")
Result = TypeVar("Result")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{_cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{name}; torch {torch.__version__}, transformers {transformers.__version__}"


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds_of(function: Callable[[], object], device: torch.device) -> float:
    start = clock(device)
    function()
    return clock(device) - start


def median_seconds(functions: Sequence[Callable[[], object]], device: torch.device, repeats: int) -> list[float]:
    """After one round to warm up. The functions alternate, so that a change in the machine's speed affects all."""
    for function in functions:
        function()
    rounds = []
    for _ in range(repeats):
        rounds.append([seconds_of(function, device) for function in functions])
    return medians(rounds)


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each round has one value for each thing measured. Returns the median of each thing."""
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """For measuring memory: a process's peak never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(device: torch.device) -> int:
    """The most memory so far: allocated on a GPU, or resident in this process (on Linux)."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def reset_peak(device: torch.device) -> None:
    """Only a GPU's peak can be reset."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
