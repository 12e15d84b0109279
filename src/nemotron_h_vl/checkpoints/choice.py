"""Which of NVIDIA's three checkpoints of Nano suits this machine."""

import functools
import logging
from typing import NamedTuple

import torch

from nemotron_h_vl.checkpoints.exhaustion import NotEnoughMemoryError
from nemotron_h_vl.checkpoints.memory import Footprint, best_device, check_device, footprint, free_memory, gigabytes
from nemotron_h_vl.checkpoints.packing import projections
from nemotron_h_vl.checkpoints.published import NANO, PACKED_NANO
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2

logger = logging.getLogger(__name__)

REPO_IDS = {"BF16": NANO, **PACKED_NANO}
# A GPU gets the most exact one that fits. A CPU decodes as fast as it reads the weights, so after BF16 it gets the
# smallest. Apple's GPU has no 8-bit floats, in which both packed formats keep something.
PREFERENCES = {"cuda": ("BF16", "FP8", "NVFP4"), "cpu": ("BF16", "NVFP4"), "mps": ("BF16",)}


class Choice(NamedTuple):
    repo_id: str
    device: str


def choose_checkpoint(device: str | None = None, dtype: str | None = None) -> Choice:
    """Logs which and why, and downloads nothing. With no `device`, the CPU comes next after the best one."""
    if device is not None:
        check_device(device)
    devices = [device] if device else list(dict.fromkeys([best_device(), "cpu"]))
    stored = nano_footprints(torch.bfloat16)
    loaded = nano_footprints(getattr(torch, dtype)) if dtype else stored
    reasons: list[str] = []
    for candidate in devices:
        free = free_memory(candidate)
        needs = []
        for name in PREFERENCES[candidate.partition(":")[0]]:
            needs.append(f"{name} needs {gigabytes(loaded[name].total)}")
            if loaded[name].total <= free.size:
                why = "; ".join([*reasons, f"{free} ({', '.join(needs)})"])
                size = gigabytes(stored[name].weights)
                logger.info("Using %s (%s to download once) on %s: %s.", REPO_IDS[name], size, candidate, why)
                return Choice(REPO_IDS[name], candidate)
        reasons.append(f"{free} ({', '.join(needs)})")
    other_device = "pass device='cpu', " if "cpu" not in devices else ""
    raise NotEnoughMemoryError(
        f"No checkpoint of the 12B model fits in memory: {'; '.join(reasons)}.\n"
        f"Close other programs, {other_device}or use a machine with more."
    )


@functools.cache
def nano_footprints(dtype: torch.dtype) -> dict[str, Footprint]:
    """Of the 12B model in each format, with its other tensors in `dtype`."""
    with torch.device("meta"):
        model = NemotronH_Nano_VL_V2(NemotronH_Nano_VL_V2_Config())  # the defaults are the 12B model's
    footprints = {"BF16": footprint(model, dtype, {})}
    for algorithm in PACKED_NANO:
        footprints[algorithm] = footprint(model, dtype, dict.fromkeys(projections(model), algorithm))
    return footprints
