"""How much memory is free for a model's weights."""

from pathlib import Path

import psutil
import torch

CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> tuple[str, int]:
    """Where the weights would go, and the bytes that are free there."""
    if torch.cuda.is_available():
        return "GPU memory", _free_gpu_memory()
    return "RAM", _free_ram()


def _free_gpu_memory() -> int:
    total_free = 0
    for device in range(torch.cuda.device_count()):
        free, _ = torch.cuda.mem_get_info(device)
        total_free += free
    return total_free


def _free_ram() -> int:
    """psutil reports the machine's memory, of which a container may be allowed less."""
    available = psutil.virtual_memory().available
    if not CGROUP_MEMORY_LIMIT.exists():
        return available
    limit = CGROUP_MEMORY_LIMIT.read_text().strip()
    if limit == "max":
        return available
    return min(available, int(limit))
