"""Round a matrix to FP8 or NVFP4, into the tensors that ModelOpt writes for it."""

import math

import torch
from torch import Tensor

from nemotron_h_vl.ops.packed_torch import GROUP

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_SMALLEST = 2.0**-9
FP4_MAX = 6.0
FP4_SIGN = 8
BLOCK = 2**18  # weights rounded at a time, so that their float32 copies stay in the CPU's cache


def encode(matrix: Tensor, algorithm: str, amax: float | None = None) -> dict[str, Tensor]:
    """The state dict of a `PackedLinear`: `weight`, `weight_scale` and, for "NVFP4", `weight_scale_2`.

    `amax` is the magnitude that the largest code stands for, by default the matrix's largest. Matrices that an engine
    fuses into one must be given the same.
    """
    largest = largest_magnitude(matrix)
    if not math.isfinite(largest):
        raise ValueError(f"A matrix that holds {largest} cannot be quantised.")
    # Any scale suits a matrix of zeros.
    limit = torch.tensor(amax or largest or 1.0, dtype=torch.float32, device=matrix.device)
    if algorithm == "FP8":
        return _encode_fp8(matrix, limit / FP8_MAX)
    if algorithm == "NVFP4":
        return _encode_nvfp4(matrix, limit / (FP4_MAX * FP8_MAX))
    raise ValueError(f"The algorithm must be 'FP8' or 'NVFP4', not {algorithm!r}.")


def largest_magnitude(matrix: Tensor) -> float:
    """NaN if the matrix holds one."""
    lowest, highest = matrix.aminmax()
    return torch.maximum(-lowest, highest).item()


def _encode_fp8(matrix: Tensor, scale: Tensor) -> dict[str, Tensor]:
    weight = torch.empty_like(matrix, dtype=FP8, memory_format=torch.contiguous_format)
    for rows in _blocks_of_rows(matrix):
        weight[rows] = (matrix[rows].float() / scale).clamp_(-FP8_MAX, FP8_MAX)
    return {"weight": weight, "weight_scale": scale}


def _encode_nvfp4(matrix: Tensor, scale_2: Tensor) -> dict[str, Tensor]:
    height, width = matrix.shape
    if width % GROUP:
        raise ValueError(f"NVFP4 needs a multiple of {GROUP} columns, and the matrix has {width}. Use FP8.")
    weight = matrix.new_empty(height, width // 2, dtype=torch.uint8)
    scale = matrix.new_empty(height, width // GROUP, dtype=FP8)
    for rows in _blocks_of_rows(matrix):
        groups = matrix[rows].float().unflatten(1, (-1, GROUP))
        exact_scale = groups.abs().amax(2) / (FP4_MAX * scale_2)
        exact_scale.masked_fill_(exact_scale == 0, 1)
        scale[rows] = exact_scale.clamp_(FP8_SMALLEST, FP8_MAX)
        step = scale[rows].float() * scale_2
        codes = _nearest_fp4(groups / step[..., None]).flatten(1)
        weight[rows] = codes[:, ::2] | codes[:, 1::2] << 4
    return {"weight": weight, "weight_scale": scale, "weight_scale_2": scale_2}


def _nearest_fp4(values: Tensor) -> Tensor:
    """A tie goes to the even code. The magnitudes are 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart."""
    magnitudes = values.abs().clamp_(max=FP4_MAX)
    # Each of the three spacings gives a code that is right in its own range, and no smaller outside it.
    codes = (magnitudes * 2).round_()
    codes = torch.minimum(codes, magnitudes.round() + 2)
    codes = torch.minimum(codes, (magnitudes / 2).round_() + 4)
    return codes.to(torch.uint8) | (values < 0).to(torch.uint8) * FP4_SIGN


def _blocks_of_rows(matrix: Tensor) -> list[slice]:
    height = max(1, BLOCK // matrix.shape[1])
    return [slice(first, first + height) for first in range(0, len(matrix), height)]
