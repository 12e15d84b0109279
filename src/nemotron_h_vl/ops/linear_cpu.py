"""Faster matrix products on a CPU than torch chooses itself, with the layers left as plain `nn.Linear`."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nemotron_h_vl.ops.native_library import PLAIN_TYPES, call_kernel, has_kernels, instead_of, warn_of_missing_kernels

# The native kernel reads the weights at the memory's speed. From so many rows of input on, arithmetic is the cost.
MIN_ROWS_FOR_BLAS = 64
MIN_ROWS_FOR_MATRIX_UNIT = 9
MIN_ROWS_TO_WIDEN = 6  # without the kernel; on fewer, torch's own 16-bit product is faster
WEIGHTS_PER_BLOCK = 2**22
BLOCK_ROW_MULTIPLE = 64  # suits the tiles of matrix products
BLOCKS_FOR_THREADS = 32
MIN_WIDTH = 512  # in a narrower layer, the detour costs more than it saves
MIN_ROWS_ON_INTEL = 512  # MKL is tuned for these CPUs, and on few rows is up to three times as fast as the other forms
MAX_ROWS_ON_INTEL = 2048  # from here on it leads again, by up to a quarter


class Linear(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...


def fast_products(x: Tensor) -> AbstractContextManager[object]:
    """For inference by layers whose input is x (..., size)."""
    if not x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    if _suits_kernel(x):
        if has_kernels():
            return OtherProducts(native_linear, x.dtype)
        if x.itemsize == 2:
            warn_of_missing_kernels()
    if x.dtype == torch.float32:
        if _beats_mkl(x):
            return OtherProducts(plain_linear, x.dtype)
    elif has_rows(x, MIN_ROWS_TO_WIDEN) and not has_matrix_unit(x.dtype):
        return OtherProducts(widened_linear, x.dtype)
    return nullcontext()


def has_rows(x: Tensor, count: int) -> bool:
    """Whether x (..., size) has at least this many."""
    return x.numel() >= count * x.shape[-1]


def _suits_kernel(x: Tensor) -> bool:
    if x.dtype not in PLAIN_TYPES or x.shape[-1] < MIN_WIDTH:
        return False
    has_unit = x.itemsize == 2 and has_matrix_unit(x.dtype)
    return not has_rows(x, MIN_ROWS_FOR_MATRIX_UNIT if has_unit else MIN_ROWS_FOR_BLAS)


def _beats_mkl(x: Tensor) -> bool:
    """Whether `plain_linear` is faster than torch's float32 product on x."""
    if x.shape[-1] < MIN_WIDTH or not torch.backends.mkl.is_available():
        return False
    return is_amd() or (has_rows(x, MIN_ROWS_ON_INTEL) and not has_rows(x, MAX_ROWS_ON_INTEL))


@functools.cache
def is_amd() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # older releases of torch do not say
        return False
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # which only AMD has


@functools.cache
def has_matrix_unit(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # On an older AVX-512 CPU, oneDNN claims bfloat16 and emulates it.
    emulates = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulates


class OtherProducts(TorchFunctionMode):
    """Replaces `F.linear` wherever it is called, so hooks and adapters run as always."""

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = linear
        self.dtype = dtype

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if function is F.linear and not kwargs and self._can_replace(types, args[0], args[1]):
            return self.linear(*args)
        return function(*args, **(kwargs or {}))

    def _can_replace(self, types: Sequence[type], x: Tensor, weight: Tensor) -> bool:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):  # a subclass has its own product
            return False
        is_cpu_matrix = weight.is_cpu and weight.ndim == 2
        return is_cpu_matrix and x.dtype == weight.dtype == self.dtype and x.numel() > 0


def _linear_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


@instead_of(_linear_in_torch)
def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """In float32, on the weights as they are stored. Like torch's 16-bit product, it rounds only the result."""
    rows, columns = weight.shape
    if x.shape[-1:] != (columns,) or not weight.is_contiguous():
        return None
    if bias is not None and not (bias.shape == (rows,) and bias.dtype == x.dtype and bias.is_contiguous()):
        return None
    y = x.new_empty(*x.shape[:-1], rows)
    matrix = (PLAIN_TYPES[weight.dtype], weight, None, rows, columns, 1.0)
    call_kernel("product", *matrix, PLAIN_TYPES[x.dtype], x.contiguous(), bias, y, x.shape[:-1].numel())
    return y


def block_height(columns: int) -> int:
    """The rows of a matrix that are widened at a time."""
    height = WEIGHTS_PER_BLOCK // columns
    return max(height - height % BLOCK_ROW_MULTIPLE, BLOCK_ROW_MULTIPLE)


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32, a block of the weights at a time. Like torch's 16-bit product, it rounds only the result."""
    wide_x = x.flatten(0, -2).float()
    output = x.new_empty(*x.shape[:-1], len(weight))
    height = block_height(weight.shape[1])
    # Every block is widened into the same memory.
    buffer = torch.empty_like(weight[:height], dtype=torch.float32)
    for start in range(0, len(weight), height):
        rows = slice(start, start + height)
        block = weight[rows]
        wide_block = buffer[: len(block)].copy_(block)
        wide_bias = None if bias is None else bias[rows].float()
        output.flatten(0, -2)[:, rows] = float32_linear(wide_x, wide_block, wide_bias)
    return output


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32. With the weights on the left, in a batch of blocks, two rows cost little more than one."""
    if has_rows(x, 3):
        return float32_linear(x, weight, bias)
    block_count = math.gcd(len(weight), BLOCKS_FOR_THREADS)
    blocks = weight.unflatten(0, (block_count, -1))
    columns = x.reshape(-1, x.shape[-1]).T.expand(block_count, -1, -1)
    transposed = torch.bmm(blocks, columns).flatten(0, 1)  # (outputs, rows)
    output = transposed.T.contiguous().view(*x.shape[:-1], -1)
    if bias is not None:
        output.add_(bias)
    return output


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is faster than MKL, which is behind `F.linear`, on many rows, and on AMD's CPUs."""
    if not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    if bias is not None:
        bias = bias.contiguous()  # oneDNN ignores its strides
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
