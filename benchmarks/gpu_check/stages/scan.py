"""One layer's scan with the pinned kernel configurations, and with those that Triton's tuner chooses here."""

import os
import sys

import torch

from benchmarks.common.scan_inputs import scan_inputs
from benchmarks.gpu_check.comparing import check_close
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import DTYPE, workload_of
from nemotron_h_vl.ops import mamba_torch
from nemotron_h_vl.ops.mamba_backends import select_ops
from nemotron_h_vl.ops.scan_configs import PINNED

TUNING_SWITCH = "NEMOTRON_H_VL_AUTOTUNE"
TOLERANCE = 0.03  # the kernels round their operands to bfloat16


def pinned(job: Job) -> None:
    os.environ.pop(TUNING_SWITCH, None)
    measure(job, "pinned")


def tuned(job: Job) -> None:
    os.environ[TUNING_SWITCH] = "1"
    os.environ.pop("MAMBA_DETERMINISTIC", None)
    measure(job, "tuned")
    for kernel, values in PINNED.items():
        chosen = tuned_config(kernel)
        if chosen is not None:
            job.note(f"{kernel} is pinned to {values}; the tuner chose {chosen}")


@torch.no_grad()
def measure(job: Job, choice: str) -> None:
    work = workload_of(job)
    inputs = scan_inputs(work.config().llm_config, work.context, DTYPE, work.device)
    scan = select_ops("auto", work.device.type).scan

    def scan_often() -> None:
        for _ in range(work.slow_steps):
            scan(*inputs)

    seconds = work.seconds(scan_often) / work.slow_steps
    job.figure(f"One layer's scan of {work.context:,} tokens, {choice}", seconds * 1e3, "ms")
    output, _ = scan(*inputs)
    reference, _ = mamba_torch.scan(*inputs)
    check_close(job, f"The {choice} scan equals torch's", output[0].flatten(1), reference[0].flatten(1), TOLERANCE)


def tuned_config(kernel: str) -> object:
    for name, module in list(sys.modules.items()):
        if name.startswith("mamba_ssm.") and kernel in vars(module):
            return getattr(vars(module)[kernel], "best_config", None)
    return None
