"""Products with an FP8 or NVFP4 matrix on a CPU, in the native kernels. `packed_torch` gives the shapes."""

import os
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from nemotron_h_vl.ops.linear_cpu import MIN_WIDTH, block_height, float32_linear, has_matrix_unit, has_rows, is_amd
from nemotron_h_vl.ops.native_library import (
    PLAIN_TYPES,
    Type,
    call_amx_kernel,
    call_kernel,
    has_amx_kernel,
    has_kernels,
    instead_of,
    warn_of_missing_kernels,
)
from nemotron_h_vl.ops.packed_torch import GROUP
from nemotron_h_vl.ops.packed_torch import product as product_in_torch

EXACT_VARIABLE = "NEMOTRON_H_VL_EXACT"
MIN_ROWS_TO_UNPACK = 64  # from there on, torch's products repay the unpacking
# From so many rows on, Intel's matrix unit is faster than the exact kernels, and than that in 8 bits.
MIN_ROWS_FOR_AMX = 5
MIN_ROWS_FOR_AMX_OVER_INT8 = 13
NAMESPACE = re.sub(r"\W", "_", __name__)  # each copy of this module has its own operator


class PackedMatrix:
    """A layer's tensors as the kernels take them. They check nothing, so the sizes are checked here."""

    def __init__(self, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> None:
        self.codes = weight.contiguous()
        self.rows, width = weight.shape
        if scale_2 is None:
            self.format = Type.FP8
            self.columns = width
            self.scales = None
            factor = scale
            is_valid = weight.dtype == torch.float8_e4m3fn
        else:
            self.format = Type.NVFP4
            self.columns = 2 * width
            self.scales = scale.contiguous()
            factor = scale_2
            has_dtypes = weight.dtype == torch.uint8 and scale.dtype == torch.float8_e4m3fn
            is_valid = has_dtypes and scale.shape == (self.rows, self.columns / GROUP)
        if not is_valid or factor.numel() != 1:
            raise ValueError(
                f"A weight of {weight.dtype} {tuple(weight.shape)} with a scale of {scale.dtype} {tuple(scale.shape)} "
                f"is no {self.format.name} matrix. Load the model again, and do not cast its packed tensors."
            )
        self.factor = float(factor)

    def kernel_for_few_rows(self, may_round: bool) -> Type:
        if self.format == Type.NVFP4:
            return Type.NVFP4_BY_INT8 if may_round else Type.NVFP4
        return Type.FP8_ON_AMD if is_amd() else Type.FP8

    def multiply(self, x: Tensor, kernel: Type) -> Tensor:
        y = x.new_empty(*x.shape[:-1], self.rows)
        matrix = (kernel, self.codes, self.scales, self.rows, self.columns, self.factor)
        call_kernel("product", *matrix, PLAIN_TYPES[x.dtype], x.contiguous(), None, y, x.shape[:-1].numel())
        return y

    def multiply_on_amx(self, x: Tensor) -> Tensor:
        """x is in bfloat16. The product is exact."""
        y = x.new_empty(*x.shape[:-1], self.rows)
        matrix = (self.format, self.codes, self.scales, self.rows, self.columns, self.factor)
        call_amx_kernel("packed_product", *matrix, x.contiguous(), y, x.shape[:-1].numel())
        return y

    def unpack(self, first_row: int, block: Tensor) -> None:
        """Fill a contiguous block with the rows from this one on."""
        scales = None if self.scales is None else self.scales[first_row:]
        matrix = (self.format, self.codes[first_row:], scales, len(block), self.columns, self.factor)
        call_kernel("unpack_matrix", *matrix, PLAIN_TYPES[block.dtype], block)


def exact_product(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    """Multiplies and sums in float32."""
    return _product(x, weight, scale, scale_2, False)


def inference_product(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    """A 16-bit x may be rounded to 8 bits in groups of 16, or the weights to 16, unless the environment forbids it."""
    return _product(x, weight, scale, scale_2, True)


def allows_rounding(x: Tensor) -> bool:
    return x.itemsize == 2 and os.environ.get(EXACT_VARIABLE, "0") in ("", "0")


def _multiply(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None, may_round: bool) -> Tensor:
    if x.dtype not in PLAIN_TYPES:
        return product_in_torch(x, weight, scale, scale_2)
    matrix = PackedMatrix(weight, scale, scale_2)
    if x.shape[-1] != matrix.columns:
        raise ValueError(f"The input has {x.shape[-1]} features, but the matrix takes {matrix.columns}.")
    may_round = may_round and allows_rounding(x)
    by_int8 = may_round and matrix.format == Type.NVFP4
    suits_amx = x.dtype == torch.bfloat16 and has_rows(x, MIN_ROWS_FOR_AMX_OVER_INT8 if by_int8 else MIN_ROWS_FOR_AMX)
    if suits_amx and has_amx_kernel():
        return matrix.multiply_on_amx(x)
    if by_int8 or not has_rows(x, MIN_ROWS_TO_UNPACK):
        return matrix.multiply(x, matrix.kernel_for_few_rows(may_round))
    in_16_bits = may_round and has_matrix_unit(x.dtype)
    return _unpacked_product(x, matrix, x.dtype if in_16_bits else torch.float32)


# torch's own form is too slow to fall back on, so compilers and modes get the kernels as an operator.
_operator = torch.library.custom_op(f"{NAMESPACE}::packed_product", _multiply, mutates_args=(), device_types="cpu")


@_operator.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None, may_round: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _product_through_torch(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None, may_round: bool) -> Tensor:
    if has_kernels() and weight.is_cpu:
        output: Tensor = _operator(x, weight, scale, scale_2, may_round)
        return output
    if not has_kernels() and x.shape[-1] >= MIN_WIDTH and not torch.compiler.is_compiling():
        warn_of_missing_kernels()
    return product_in_torch(x, weight, scale, scale_2)


_product = instead_of(_product_through_torch)(_multiply)


def _unpacked_product(x: Tensor, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """On many rows, unpacking costs little beside the product, and torch's own products are the fastest."""
    flat = x.reshape(-1, matrix.columns).to(dtype)
    linear = float32_linear if dtype == torch.float32 else F.linear
    output = x.new_empty(len(flat), matrix.rows)
    height = min(block_height(matrix.columns), matrix.rows)
    buffer = flat.new_empty(height, matrix.columns)
    for first in range(0, matrix.rows, height):
        block = buffer[: matrix.rows - first]
        matrix.unpack(first, block)
        output[:, first : first + height] = linear(flat, block)
    return output.view(*x.shape[:-1], matrix.rows)
