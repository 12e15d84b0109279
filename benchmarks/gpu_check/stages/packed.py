"""The whole model as an FP8 or NVFP4 checkpoint, within the memory of the card that such a checkpoint is for."""

import torch
from torch import Tensor, nn

from benchmarks.common.measure import peak_bytes, reset_peak
from benchmarks.common.packed_checkpoint import NVFP4_GROUP, write_packed
from benchmarks.gpu_check.comparing import check_against_eager, check_close
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.limits import NanoLimits
from benchmarks.gpu_check.workload import DTYPE, never_stop, workload_of
from nemotron_h_vl import NemotronH_Nano_VL_V2

CARD_BYTES = {"NVFP4": 16e9, "FP8": 24e9}
E2M1_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
COMPARED_OUTPUTS = 1024  # of a layer's; all of them would take gigabytes in float64
TOLERANCE = 0.01  # the matrix and the product are each rounded to bfloat16


def measure(job: Job, algorithm: str) -> None:
    work = workload_of(job)
    write_packed(job.scratch, work.config(), algorithm, work.device)
    if not job.is_rehearsal:
        cap_memory(CARD_BYTES[algorithm])
    reset_peak(work.device)
    model = NemotronH_Nano_VL_V2.from_pretrained(job.scratch, device_map=work.device, dtype=DTYPE)
    never_stop(model)
    check_products(job, model.language_model.backbone.layers[0].mixer.in_proj, algorithm)

    limits = NanoLimits(model, job.machine)
    inputs = work.picture_inputs()
    context = inputs["input_ids"].shape[1]
    first_token = work.seconds_to_first_token(model, inputs, **work.default_path)
    least = limits.first_token_seconds(len(inputs["pixel_values"]), context)
    job.figure(f"{algorithm}, first token", first_token * 1e3, "ms", least * 1e3)
    seconds = work.seconds_a_step(model, inputs, work.slow_steps, **work.default_path)
    job.figure(f"{algorithm}, decoding", 1 / seconds, "tokens/s", limits.tokens_a_second(1, context))
    job.figure(f"{algorithm}, peak memory", peak_bytes(work.device) / 1e9, "GB", limits.memory(context) / 1e9)
    check_against_eager(job, f"The {algorithm} model equals eager", model, inputs)


def cap_memory(size: float) -> None:
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))


@torch.no_grad()
def check_products(job: Job, layer: nn.Linear, algorithm: str) -> None:
    matrix = decode_nvfp4(layer) if algorithm == "NVFP4" else decode_fp8(layer)
    for rows in (1, 8, 600):  # a step, a batch and a prompt
        x = torch.randn(rows, layer.in_features, device=layer.weight.device, dtype=DTYPE)
        product = layer(x)[:, :COMPARED_OUTPUTS]
        check_close(job, f"{algorithm} times {rows} row(s) equals float64", product, x.double() @ matrix.T, TOLERANCE)


def decode_fp8(layer: nn.Linear) -> Tensor:
    return layer.weight[:COMPARED_OUTPUTS].float().double() * layer.weight_scale.double()


def decode_nvfp4(layer: nn.Linear) -> Tensor:
    """By a table, which shares nothing with the layer's own decoding. A byte's low four bits come first."""
    pairs = layer.weight[:COMPARED_OUTPUTS].long()
    codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(1)
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float64, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])[codes]
    block_scales = layer.weight_scale[:COMPARED_OUTPUTS].float().repeat_interleave(NVFP4_GROUP, dim=1)
    return values * block_scales.double() * layer.weight_scale_2.double()
