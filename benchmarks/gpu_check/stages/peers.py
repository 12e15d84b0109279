"""transformers' own `nemotron_h` and `radio` beside ours. The language models share their weights and kernels."""

from functools import partial

import torch

from benchmarks.common.inputs import random_ids
from benchmarks.common.peers import language_peer, vision_peer
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.limits import NanoLimits
from benchmarks.gpu_check.workload import DTYPE, workload_of


@torch.no_grad()
def measure(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    limits = NanoLimits(model, job.machine)

    tiles = work.picture_inputs()["pixel_values"].to(DTYPE)
    encoders = {"this model": model.vision_model, "transformers": vision_peer(model.vision_model)}
    for name, encoder in encoders.items():
        seconds = work.seconds(partial(encoder, tiles))
        least = limits.vision_seconds(len(tiles))
        job.figure(f"The vision encoder, {len(tiles)} tiles, {name}", seconds * 1e3, "ms", least * 1e3)

    text = {"input_ids": random_ids(1, work.context, work.device)}
    peer = language_peer(model.language_model)
    for name, language_model in (("this model", model), ("transformers", peer)):
        seconds = work.seconds_to_first_token(language_model, text)
        least = limits.prefill_seconds(work.context)
        job.figure(f"First token, {work.context:,} tokens of text, {name}", seconds * 1e3, "ms", least * 1e3)
    step = work.seconds_a_step(peer, text, work.slow_steps, eos_token_id=None)
    job.figure("Decoding, transformers", 1 / step, "tokens/s", limits.tokens_a_second(1, work.context))
