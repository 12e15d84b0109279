"""A training step of the whole model with LoRA and gradient checkpointing."""

from benchmarks.common.inputs import random_ids
from benchmarks.common.measure import peak_bytes, seconds_of
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import workload_of
from nemotron_h_vl import LORA_TARGETS

RANK = 16


def lora_step(job: Job) -> None:
    job.require("peft")
    from peft import LoraConfig, get_peft_model

    work = workload_of(job)
    base = work.nano()
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=RANK, target_modules=LORA_TARGETS)).train()
    ids = random_ids(1, work.training_tokens, work.device)

    def step() -> None:
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    job.figure("LoRA, the first step, which tunes the backward kernels", seconds_of(step, work.device), "s")
    speed = work.training_tokens / work.seconds(step)
    job.figure(f"LoRA, forward and backward on {work.training_tokens:,} tokens", speed, "tokens/s")
    job.figure("LoRA, peak memory", peak_bytes(work.device) / 1e9, "GB")

    # B starts at zero, so A has no gradient yet.
    gradients = {name: weight.grad for name, weight in model.named_parameters() if ".lora_B." in name}
    unusable = []
    for name, gradient in gradients.items():
        if gradient is None or not gradient.isfinite().all() or not gradient.any():
            unusable.append(name)
    detail = f"{len(unusable)} of {len(gradients)} do not: {unusable[:3]}"
    job.check("Every adapter gets a finite gradient that is not zero", bool(gradients) and not unusable, detail)
