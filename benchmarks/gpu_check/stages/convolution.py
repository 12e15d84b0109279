"""What inference loses where causal-conv1d is not installed."""

import sys

from benchmarks.common.inputs import random_ids
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.job import Job, Skip
from benchmarks.gpu_check.workload import workload_of
from nemotron_h_vl.ops.mamba_cuda import missing_packages

DECODING = "Decoding {} causal-conv1d"
PREFILL = "Prefill {} causal-conv1d"


def with_package(job: Job) -> None:
    problem = missing_packages().get("causal-conv1d")
    if problem and not job.is_rehearsal:
        raise Skip(f"needs causal-conv1d ({problem}); install it, or pass its sdist as --causal-conv1d")
    measure(job, "with")


def without_package(job: Job) -> None:
    sys.modules["causal_conv1d"] = None  # importing it now fails
    if "causal-conv1d" not in missing_packages():
        raise RuntimeError("causal-conv1d was imported before this step could hide it.")
    measure(job, "without")
    for name, loss_name in ((DECODING, targets.DECODING_LOSS), (PREFILL, targets.PREFILL_LOSS)):
        kept = job.earlier_figure(name.format("without")) / job.earlier_figure(name.format("with"))
        job.figure(loss_name, 100 * (1 - kept), "%")


def measure(job: Job, preposition: str) -> None:
    work = workload_of(job)
    model = work.nano()
    text = {"input_ids": random_ids(1, work.context, work.device)}
    step = work.seconds_a_step(model, text, work.steps, **work.default_path)
    job.figure(DECODING.format(preposition), 1 / step, "tokens/s")
    prefill = work.seconds_to_first_token(model, text, **work.default_path)
    job.figure(PREFILL.format(preposition), work.context / prefill, "tokens/s")
