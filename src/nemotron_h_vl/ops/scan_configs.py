"""Fixed launch configurations for the forward kernels of mamba-ssm's scan.

Left alone, Triton compiles and times 42 configurations in the first prefill of every process, and its tuner is not
safe for threads. The backward kernels are still tuned.
"""

import copy
import functools
import os
import sys
import warnings
from typing import Protocol

import torch

AUTOTUNE_VARIABLE = "NEMOTRON_H_VL_AUTOTUNE"
KERNEL_PACKAGE = "mamba_ssm.ops.triton."
LAUNCH_OPTIONS = ("num_warps", "num_stages")


def _matrix_tile(m: int, n: int, k: int, warps: int, stages: int) -> dict[str, int]:
    return {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "num_warps": warps, "num_stages": stages}


# Each is one of mamba-ssm's own candidates for that kernel.
PINNED: dict[str, dict[str, int]] = {
    "_chunk_cumsum_fwd_kernel": {"BLOCK_SIZE_H": 8},
    "_chunk_state_fwd_kernel": _matrix_tile(64, 128, 32, warps=4, stages=4),
    "_state_passing_fwd_kernel": {"BLOCK_SIZE": 512},
    "_bmm_chunk_fwd_kernel": _matrix_tile(64, 64, 32, warps=2, stages=4),
    "_chunk_scan_fwd_kernel": _matrix_tile(64, 32, 32, warps=2, stages=5),
}
# In float32 the larger tile takes up to 97 kB, which leaves a small card no margin for another release of Triton.
PINNED_FOR_SMALL_CARDS = PINNED | {"_chunk_state_fwd_kernel": _matrix_tile(64, 64, 32, warps=2, stages=4)}
SMALL_CARD_SHARED_BYTES = 99 * 1024  # for one block, on sm_86, sm_89 and sm_120


class Config(Protocol):
    """Triton's: the kernel's block sizes, beside the launch options."""

    kwargs: dict[str, int]


class Autotuner(Protocol):
    """Triton's. With one configuration it times nothing."""

    configs: list[Config]
    cache_results: bool


@functools.cache
def configure_scan() -> None:
    """Call this after mamba-ssm is imported. It asks the GPUs for their size, so it initialises CUDA."""
    tuners = _find_tuners()
    if _is_tuning_requested():
        if tuners and all(len(tuner.configs) == 1 for tuner in tuners.values()):
            _warn(f"{AUTOTUNE_VARIABLE}=1 has no effect: mamba-ssm's deterministic mode leaves nothing to tune.")
        _keep_tuning_results(tuners)
        return

    shared_bytes = _least_shared_bytes()
    if shared_bytes < SMALL_CARD_SHARED_BYTES:
        _warn("The Mamba scan has no fixed configuration for this GPU. Its first call on a machine tunes one, slowly.")
        _keep_tuning_results(tuners)
        return

    table = PINNED if shared_bytes > SMALL_CARD_SHARED_BYTES else PINNED_FOR_SMALL_CARDS
    not_pinned = []
    for name, values in table.items():
        if name in tuners and _takes(tuners[name], values):
            _pin(tuners[name], values)
        else:
            not_pinned.append(name)
    if not_pinned:
        _warn(
            f"This release of mamba-ssm lacks {', '.join(not_pinned)}, or has other block sizes there, so the first "
            "call in a process may spend time on tuning. mamba-ssm 2.3.2 starts without it."
        )


def _is_tuning_requested() -> bool:
    value = os.environ.get(AUTOTUNE_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{AUTOTUNE_VARIABLE} is {value!r}; it must be 0 or 1.")
    return value == "1"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _find_tuners() -> dict[str, Autotuner]:
    """Those of the pinned kernels, in whichever of mamba-ssm's modules they are."""
    tuners = {}
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(KERNEL_PACKAGE):
            continue
        for name in PINNED:
            kernel = getattr(module, name, None)
            if kernel is not None and hasattr(kernel, "configs"):
                tuners[name] = kernel
    return tuners


def _least_shared_bytes() -> int:
    """The most shared memory that a block can have on every GPU, since they all use the same tuners."""
    sizes = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        sizes.append(getattr(properties, "shared_memory_per_block_optin", 0))  # ROCm may not say
    return min(sizes, default=SMALL_CARD_SHARED_BYTES)


def _keep_tuning_results(tuners: dict[str, Autotuner]) -> None:
    """In Triton's cache on disk, so that only the first process tunes."""
    for tuner in tuners.values():
        tuner.cache_results = True


def _block_sizes(values: dict[str, int]) -> dict[str, int]:
    return {name: value for name, value in values.items() if name not in LAUNCH_OPTIONS}


def _takes(tuner: Autotuner, values: dict[str, int]) -> bool:
    return tuner.configs[0].kwargs.keys() == _block_sizes(values).keys()


def _pin(tuner: Autotuner, values: dict[str, int]) -> None:
    # A copy keeps the hook with which a kernel may clear its outputs.
    config = copy.copy(tuner.configs[0])
    config.kwargs = _block_sizes(values)
    for option in LAUNCH_OPTIONS:
        if option in values:
            setattr(config, option, values[option])
    tuner.configs = [config]
