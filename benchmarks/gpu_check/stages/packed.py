"""The whole model as an FP8 or NVFP4 checkpoint, within the memory of the card that such a checkpoint is for."""

import torch

from benchmarks.common.measure import peak_bytes, reset_peak
from benchmarks.common.packed_checkpoint import write_packed
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.comparing import check_against_eager
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.kept_graph import report_replay
from benchmarks.gpu_check.limits import NanoLimits
from benchmarks.gpu_check.workload import DTYPE, never_stop, workload_of
from nemotron_h_vl import NemotronH_Nano_VL_V2

CARD_BYTES = {"NVFP4": 16e9, "FP8": 24e9}


def measure(job: Job, algorithm: str) -> None:
    work = workload_of(job)
    write_packed(job.scratch, work.config(), algorithm, work.device)
    if not job.is_rehearsal:
        cap_memory(CARD_BYTES[algorithm])
    reset_peak(work.device)
    model = NemotronH_Nano_VL_V2.from_pretrained(job.scratch, device_map=work.device, dtype=DTYPE)
    never_stop(model)

    limits = NanoLimits(model, job.machine)
    inputs = work.picture_inputs()
    context = inputs["input_ids"].shape[1]
    first_token = work.seconds_to_first_token(model, inputs, **work.default_path)
    least = limits.first_token_seconds(len(inputs["pixel_values"]), context)
    job.figure(f"{algorithm}, first token", first_token * 1e3, "ms", least * 1e3)
    seconds = work.seconds_a_step(model, inputs, work.steps, **work.default_path)
    limit = limits.tokens_a_second(1, context)
    job.figure(targets.PACKED.format(algorithm), 1 / seconds, "tokens/s", limit)
    peak = peak_bytes(work.device)
    job.figure(targets.PACKED_MEMORY.format(algorithm), peak / 1e9, "GB", limits.memory(context) / 1e9)
    report_replay(job, targets.PACKED.format(algorithm), model, limit)
    check_against_eager(job, f"The {algorithm} model equals eager", model, inputs)


def cap_memory(size: float) -> None:
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))
