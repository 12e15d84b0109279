"""`nemotron-h-vl info`: versions, the device, and the kernels in use or why they are not."""

import platform
from argparse import Namespace
from importlib import metadata

import torch

from nemotron_h_vl.checkpoints.memory import best_device, free_memory
from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.ops.mamba_cuda import INSTALL_COMMANDS, describe_missing, missing_packages
from nemotron_h_vl.ops.native_library import describe_kernels, has_kernels, why_missing
from nemotron_h_vl.ops.packed_cuda import find_obstacle

PACKAGES = (
    "nemotron-h-vl",
    "torch",
    "transformers",
    "timm",
    "av",
    "pillow-heif",
    "bitsandbytes",
    "triton",
    *INSTALL_COMMANDS,
    "flash-attn",
)
KERNELS = {"Mamba scan, step, norm": "mamba-ssm", "Mamba convolution": "causal-conv1d"}


def run(args: Namespace, options: Options) -> None:
    place, free = free_memory(best_device())
    rows = {"Python": platform.python_version()}
    for package in PACKAGES:
        rows[package] = _version(package)
    rows["Device"] = f"{_device()}; {free / 1e9:.1f} GB of {place} free"
    for operations, package in KERNELS.items():
        rows[operations] = _kernel(package)
    rows["Attention"] = _attention()
    rows["CPU kernels"] = describe_kernels() if has_kernels() else f"none. {why_missing()}"
    rows["FP8 on a GPU"] = _packed_kernel(is_nvfp4=False)
    rows["NVFP4 on a GPU"] = _packed_kernel(is_nvfp4=True)
    for label, value in rows.items():
        print(f"{label:<24}{value}")
    if torch.cuda.is_available() and missing_packages():
        print(f"\n{describe_missing()}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _device() -> str:
    if best_device() == "mps":
        return "Apple's GPU"
    if not torch.cuda.is_available():
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))


def _kernel(package: str) -> str:
    if not torch.cuda.is_available():
        in_use = "the CPU kernels" if has_kernels() and best_device() == "cpu" else "torch"
        return f"{in_use}, because {package} needs a CUDA device and there is none"
    if package not in missing_packages():
        return package
    if package == "causal-conv1d" and "mamba-ssm" not in missing_packages():
        return "Triton; torch with gradients, because causal-conv1d cannot be imported"
    return f"torch, because {package} cannot be imported"


def _packed_kernel(is_nvfp4: bool) -> str:
    """Tries the kernels on the current GPU, as a model would."""
    if not torch.cuda.is_available():
        return "none, because there is no CUDA device"
    try:
        obstacle = find_obstacle(torch.device("cuda"), torch.bfloat16, is_nvfp4)
    except torch.OutOfMemoryError:
        return "not tried, because the GPU's memory is full"
    return "Triton" if obstacle is None else f"torch, because {obstacle}"


def _attention() -> str:
    if not torch.cuda.is_available():
        return "sdpa"
    if torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0):
        return "sdpa, on its flash kernel"
    return "sdpa; this GPU or build of torch has no flash kernel"
