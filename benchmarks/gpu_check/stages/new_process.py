"""The first answer of a process, after its model is on the device."""

import os
from pathlib import Path

from benchmarks.common.generation import Stopwatch
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import SHORT_ANSWER, workload_of


def with_empty_cache(job: Job) -> None:
    measure(job, targets.EMPTY_CACHE, "empty")


def with_filled_cache(job: Job) -> None:
    """By the step before, with which it shares the folder."""
    measure(job, targets.FILLED_CACHE, "filled")


def measure(job: Job, name: str, cache_state: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(job.scratch)
    kernels_before = count_kernels(job.scratch)
    work = workload_of(job)
    model = work.nano()
    inputs = work.picture_inputs()
    stopwatch = Stopwatch(work.device)
    model.generate(**inputs, **work.default_path, max_new_tokens=SHORT_ANSWER, streamer=stopwatch)
    job.figure(name, stopwatch.times[0], "s")
    with_capture = stopwatch.times[-1] - stopwatch.times[0]
    job.figure(f"The next {SHORT_ANSWER - 1} tokens and the capture, {cache_state} Triton cache", with_capture, "s")
    job.figure(f"Compiled, {cache_state} Triton cache", count_kernels(job.scratch) - kernels_before, "kernels")


def count_kernels(cache: Path) -> int:
    return len(list(cache.rglob("*.cubin")))
