"""The whole model on a video, with prompt lookup, and on a prompt that nearly fills its context."""

import torch

from benchmarks.common.generation import SETTLING_STEPS, Stopwatch, time_copying
from benchmarks.common.inputs import random_ids, video_inputs
from benchmarks.common.measure import peak_bytes
from benchmarks.gpu_check.comparing import check_against_eager
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.limits import NanoLimits
from benchmarks.gpu_check.workload import picture, workload_of


def video(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    inputs = dict(video_inputs(work.processor(), picture(), work.frames).to(work.device))
    for rate in (0.0, model.config.video_pruning_rate):
        seconds = work.seconds_to_first_token(model, inputs, **work.default_path, video_pruning_rate=rate)
        job.figure(f"First token, {work.frames} frames, pruning rate {rate:g}", seconds * 1e3, "ms")
    check_against_eager(job, "A pruned video equals eager", model, inputs)


def prompt_lookup(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    tokens = 2 * work.steps
    time_copying(model, tokens, prompt_lookup_num_tokens=10)  # compiles kernels for each number of draft tokens
    seconds = time_copying(model, tokens, prompt_lookup_num_tokens=10)
    job.figure("Copying, with prompt lookup of 10 tokens", 1 / seconds, "tokens/s")


def long_prompt(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    limits = NanoLimits(model, job.machine)
    ids = random_ids(1, work.long_context, work.device)
    model.generate(ids[:, : work.long_context // 8], max_new_tokens=1)  # compiles kernels

    stopwatch = Stopwatch(work.device)
    output = model.generate(
        ids,
        **work.default_path,
        max_new_tokens=1 + SETTLING_STEPS + work.slow_steps,
        streamer=stopwatch,
        output_logits=True,
        return_dict_in_generate=True,
    )
    step = (stopwatch.times[-1] - stopwatch.times[SETTLING_STEPS]) / work.slow_steps
    name = f"A prompt of {work.long_context:,} tokens"
    job.figure(f"{name}: first token", stopwatch.times[0], "s", limits.prefill_seconds(work.long_context))
    job.figure(f"{name}: decoding", 1 / step, "tokens/s", limits.tokens_a_second(1, work.long_context))
    job.figure(f"{name}: peak memory", peak_bytes(work.device) / 1e9, "GB", limits.memory(work.long_context) / 1e9)
    job.check(f"{name} gives finite logits", bool(torch.stack(output.logits).isfinite().all()))
