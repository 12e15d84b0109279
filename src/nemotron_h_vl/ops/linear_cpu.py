"""Faster matrix products on a CPU than torch chooses itself, with the layers left as plain `nn.Linear`."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# In 16 bits: with fewer rows of input, reading the weights is the cost, and torch's own code does that at full speed.
MIN_ROWS = 6
WEIGHTS_PER_BLOCK, BLOCKS_FOR_THREADS = 2**22, 32
MIN_FLOAT32_WIDTH = 512  # in a narrower layer, the detour costs more than it saves
MIN_ROWS_ON_INTEL = 512  # MKL is tuned for these CPUs, and on few rows is up to three times as fast as the other forms


def fast_products(x: Tensor) -> AbstractContextManager[Any]:
    """For inference by layers whose input is x (..., size)."""
    if not x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    if x.dtype == torch.float32:
        gains = x.shape[-1] >= MIN_FLOAT32_WIDTH and torch.backends.mkl.is_available()
        gains = gains and (is_amd() or x.numel() >= MIN_ROWS_ON_INTEL * x.shape[-1])
        return OtherProducts(plain_linear, x.dtype) if gains else nullcontext()
    gains = x.numel() >= MIN_ROWS * x.shape[-1] and not has_matrix_unit(x.dtype)
    return OtherProducts(widened_linear, x.dtype) if gains else nullcontext()


@functools.cache
def is_amd() -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not say
    return bool(capabilities.get("sse4a"))  # which only AMD has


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

    def __init__(self, linear: Callable[..., Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.linear, self.dtype = linear, dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.linear and not kwargs and all(kind in (Tensor, nn.Parameter) for kind in types):
            x, weight = args[:2]
            if weight.is_cpu and weight.ndim == 2 and x.dtype == weight.dtype == self.dtype and x.numel():
                return self.linear(*args)
        return function(*args, **kwargs or {})


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32, a block of the weights at a time. Like torch's 16-bit product, it rounds only the result."""
    wide, output = x.flatten(0, -2).float(), x.new_empty(*x.shape[:-1], len(weight))
    height = max(64, WEIGHTS_PER_BLOCK // weight.shape[1] // 64 * 64)
    buffer = torch.empty_like(weight[:height], dtype=torch.float32)
    for start in range(0, len(weight), height):
        rows = slice(start, start + height)
        block = buffer[: len(weight[rows])].copy_(weight[rows])
        output.flatten(0, -2)[:, rows] = float32_linear(wide, block, None if bias is None else bias[rows].float())
    return output


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32. With the weights on the left, in a batch of blocks, two rows cost little more than one."""
    if x.numel() > 2 * x.shape[-1]:
        return float32_linear(x, weight, bias)
    blocks = weight.unflatten(0, (math.gcd(len(weight), BLOCKS_FOR_THREADS), -1))
    columns = x.reshape(-1, x.shape[-1]).T.expand(len(blocks), -1, -1)
    output = torch.bmm(blocks, columns).flatten(0, 1).T.contiguous().view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is faster than MKL, which is behind `F.linear`, on many rows, and on AMD's CPUs."""
    if not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
