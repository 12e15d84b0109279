"""What is installed, and how fast the device moves memory and multiplies."""

import importlib.metadata
import os

import torch

from benchmarks.common.measure import describe
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import DTYPE, Workload, workload_of
from nemotron_h_vl.ops.mamba_cuda import missing_packages

PACKAGES = ("triton", "mamba-ssm", "causal-conv1d", "peft", "pytest")
SETTINGS = ("MAMBA_DETERMINISTIC", "NEMOTRON_H_VL_AUTOTUNE", "CUDA_LAUNCH_BLOCKING", "PYTORCH_CUDA_ALLOC_CONF")
CALLS = 16  # timed together, so that the wait for the device does not count


def measure(job: Job) -> None:
    if not job.is_rehearsal and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no CUDA device. To try the check anyway, pass --rehearse.")
    work = workload_of(job)
    bandwidth = measure_bandwidth(work)
    flops = measure_flops(work)
    capability = () if job.is_rehearsal else torch.cuda.get_device_capability()
    job.results.append(
        job.stage.name,
        "machine",
        description=describe(work.device),
        bandwidth=bandwidth,
        flops=flops,
        architecture="".join(map(str, capability)),
    )
    job.figure("Memory bandwidth, in a copy", bandwidth / 1e9, "GB/s")
    job.figure("A large matrix product in bfloat16", flops / 1e12, "TFLOP/s")

    job.note(", ".join(f"{package} {version_of(package)}" for package in PACKAGES))
    for name in SETTINGS:
        if name in os.environ:
            job.note(f"{name} is {os.environ[name]!r}, which can change the figures.")
    if not job.is_rehearsal:
        problem = missing_packages().get("mamba-ssm")
        job.check("mamba-ssm's kernels can be imported", problem is None, problem or "")


def measure_bandwidth(work: Workload) -> float:
    """Bytes read and written in a second."""
    source = torch.rand(work.copied_bytes // 4, device=work.device)
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(CALLS):
            target.copy_(source)

    return CALLS * 2 * source.nbytes / work.seconds(copy)


def measure_flops(work: Workload) -> float:
    left, right = torch.randn(2, work.matrix_size, work.matrix_size, device=work.device, dtype=DTYPE)

    def multiply() -> None:
        for _ in range(CALLS):
            torch.mm(left, right)

    return CALLS * 2 * work.matrix_size**3 / work.seconds(multiply)


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
