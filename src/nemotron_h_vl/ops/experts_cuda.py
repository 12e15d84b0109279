"""The kernels with which a CUDA graph runs routed experts.

They are imported on first use, and are tried on small experts before a model depends on them.
"""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from nemotron_h_vl.ops.expert_tables import Matrix, make_table
from nemotron_h_vl.ops.packed_cuda import draw_matrix, find_kernel_obstacle
from nemotron_h_vl.ops.packed_torch import product as packed_product

TRIAL_EXPERTS = 4
TRIAL_CHOSEN = 2
TRIAL_TOKENS = 3
TRIAL_WIDTH = 320  # more than a step of the kernel's loop, and no whole number of them

# `route` and `mix`, once `find_obstacle` has found none. Plain attributes, as torch.compile cannot follow an import.
kernels = SimpleNamespace()


@functools.cache
def find_obstacle(device: torch.device, dtype: torch.dtype, matrix_format: str) -> str | None:
    """Why the kernels cannot be used, with the way out, or None if they can."""
    return find_kernel_obstacle(device, dtype, _load_kernels, lambda: _try_kernels(device, dtype, matrix_format))


def _load_kernels() -> None:
    from nemotron_h_vl.ops.experts_triton import mix, route

    kernels.route = route
    kernels.mix = mix


def _try_kernels(device: torch.device, dtype: torch.dtype, matrix_format: str) -> float:
    """Their relative error beside torch on the CPU. The caller's random numbers are left alone."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        x = (torch.randn(TRIAL_TOKENS, TRIAL_WIDTH, generator=generator) / 4).to(dtype)
        gate = (torch.randn(TRIAL_EXPERTS, TRIAL_WIDTH, generator=generator) / 4).to(dtype)
        matrices = [_draw_expert(matrix_format, dtype, generator) for _ in range(TRIAL_EXPERTS)]
        weights, chosen = F.linear(x.float(), gate.float()).sigmoid().topk(TRIAL_CHOSEN)
        # Each matrix serves as both projections.
        outputs = torch.stack([_product(_product(x.float(), each).relu().square(), each) for each in matrices], dim=1)
        want = (outputs.take_along_dim(chosen[..., None], dim=1) * weights[..., None]).sum(1)

    x = x.to(device)
    matrices = [Matrix(*(part.to(device) for part in matrix if part is not None)) for matrix in matrices]
    table = make_table(matrices)
    bias = torch.zeros(TRIAL_EXPERTS, dtype=torch.float32, device=device)
    got = kernels.mix(x, *kernels.route(x, gate.to(device), bias, TRIAL_CHOSEN, False, 1.0), table, table)
    return float((got.cpu().float() - want).norm() / want.norm())


def _draw_expert(matrix_format: str, dtype: torch.dtype, generator: torch.Generator) -> Matrix:
    if matrix_format == "plain":
        return Matrix((torch.randn(TRIAL_WIDTH, TRIAL_WIDTH, generator=generator) / 16).to(dtype))
    return Matrix(*draw_matrix(matrix_format == "NVFP4", TRIAL_WIDTH, TRIAL_WIDTH, generator))


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.scale is None:
        return F.linear(x, matrix.weight.float())
    return packed_product(x, matrix.weight, matrix.scale, matrix.scale_2)
