"""Decoding with Nano Omni's language model, beside the speed of reading the weights that a token uses."""

import torch

from benchmarks.common.inputs import random_ids
from benchmarks.common.models import random_language_model
from benchmarks.common.packed_layers import as_in_nano_omni, pack_in_place
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.comparing import check_against_eager
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.kept_graph import report_replay
from benchmarks.gpu_check.limits import DecodingLimits
from benchmarks.gpu_check.workload import DTYPE, never_stop, workload_of
from nemotron_h_vl import NemotronHForCausalLM
from nemotron_h_vl.hybrid.experts import Router


def measure(job: Job) -> None:
    work = workload_of(job)
    model = random_language_model(work.device, DTYPE, **work.expert_sizes)
    never_stop(model)
    report(job, targets.EXPERTS, model)
    model.release_cuda_graph()
    pack_in_place(model, as_in_nano_omni)
    report(job, f"{targets.EXPERTS} as NVFP4", model)


def report(job: Job, name: str, model: NemotronHForCausalLM) -> None:
    work = workload_of(job)
    text = {"input_ids": random_ids(1, work.context, work.device)}
    limit = DecodingLimits(model, job.machine).tokens_a_second(1, work.context)
    job.figure(name, 1 / work.seconds_a_step(model, text, work.steps, **work.default_path), "tokens/s", limit)
    report_replay(job, name, model, limit)

    # Random routers have near ties, which rounding would decide differently on the two paths.
    biases = [module.e_score_correction_bias for module in model.modules() if isinstance(module, Router)]
    for bias in biases:
        bias.copy_(torch.randperm(len(bias)))
    check_against_eager(job, f"{name} equals eager", model, text)
    for bias in biases:
        bias.zero_()
