"""Products with an FP8 or NVFP4 matrix in plain torch, for any device. The other back ends have the same signatures.

FP8 is `weight` (rows, columns) in E4M3, times the scalar `scale`; `scale_2` is None. NVFP4 is `weight`
(rows, columns / 2) with two E2M1 codes in a byte, times `scale` (rows, columns / 16) in E4M3, times the scalar
`scale_2`.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 16  # NVFP4 columns that share a scale
# Weights decoded at a time. On a CPU they should stay in its cache; on a GPU each block costs kernel launches.
CPU_BLOCK = 2**20
GPU_BLOCK = 2**26
ROWS_FOR_A_PROMPT = 512  # every block reads the whole input, so a long input gets taller blocks


def product(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    """x (..., columns) @ matrix.T, in the dtype of x."""
    flat = _as_operand(x)
    output = x.new_empty(*x.shape[:-1], len(weight))
    for rows, block in _decode_blocks(weight, scale, scale_2, flat):
        output.view(-1, len(weight))[:, rows] = F.linear(flat, block)
    return output


def input_gradient(gradient: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    """gradient (..., rows) @ matrix, in the dtype of the gradient."""
    flat = _as_operand(gradient)
    total = flat.new_zeros(())
    for rows, block in _decode_blocks(weight, scale, scale_2, flat):
        total = total + flat[:, rows] @ block
    return total.view(*gradient.shape[:-1], total.shape[1]).to(gradient.dtype)


def _as_operand(x: Tensor) -> Tensor:
    """(..., width) -> (tokens, width). A CPU multiplies in float32, which is what decoding gives."""
    flat = x.reshape(-1, x.shape[-1])
    return flat.to(torch.promote_types(x.dtype, torch.float32)) if x.is_cpu else flat


def _decode_blocks(
    weight: Tensor, scale: Tensor, scale_2: Tensor | None, operand: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of the matrix in the operand's dtype, each with the rows that it covers."""
    if scale_2 is None:
        columns = weight.shape[1]
        factor = scale.float() * 2**8
    else:
        columns = weight.shape[1] * 2
        factor = scale_2.float() * 2 ** (8 + 14)
    block_size = CPU_BLOCK if weight.is_cpu else GPU_BLOCK
    height = max(block_size // columns, min(len(operand), ROWS_FOR_A_PROMPT))
    for first in range(0, len(weight), height):
        rows = slice(first, first + height)
        if scale_2 is None:
            block = _fp8_over_2_to_the_8(weight[rows]).mul_(factor)
        else:
            groups = _fp4_over_2_to_the_14(weight[rows]).unflatten(1, (-1, GROUP))
            group_scales = _fp8_over_2_to_the_8(scale[rows]).mul_(factor)
            block = groups.mul_(group_scales[..., None]).flatten(1)
        yield rows, block.to(operand.dtype)


# Both formats are float16 with fewer bits. With its bits moved to their places in one, a code keeps its value,
# subnormals included, up to a power of two from the exponents' biases. On a CPU that is faster than a lookup table
# or torch's own cast, and it needs no table on the device.
def _fp8_over_2_to_the_8(codes: Tensor) -> Tensor:
    """seeeemmm -> s0eeeemm m0000000, as float32."""
    shifted = codes.view(torch.int8).short().mul_(1 << 7)  # the sign now fills the two top bits
    return shifted.bitwise_and_(~0x4000).view(torch.float16).float()


def _fp4_over_2_to_the_14(pairs: Tensor) -> Tensor:
    """seem -> s000eem0 00000000, as float32. A byte's low nibble comes first."""
    on_top = pairs.int().mul_(1 << 12 | 1 << 24).view(torch.int16)  # each nibble leads an int16 of its own
    shifted = on_top.bitwise_right_shift_(3)  # the sign now fills the four top bits
    return shifted.bitwise_and_(~0x71FF).view(torch.float16).float()
