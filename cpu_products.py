"""Fast 16-bit matrix products on a CPU that has no unit for them, with the layers left as plain `nn.Linear`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# With fewer rows of input, reading the weights is the cost, and torch's own code does that at full speed.
MIN_ROWS = 6
WEIGHTS_PER_BLOCK = 2**22


def fast_products(x: Tensor) -> AbstractContextManager[Any]:
    """For inference by layers whose input is x (..., size)."""
    if not x.is_cpu or x.numel() < MIN_ROWS * x.shape[-1] or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return nullcontext()
    return nullcontext() if has_matrix_unit(x.dtype) or torch.is_autocast_enabled("cpu") else WidenedProducts()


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


class WidenedProducts(TorchFunctionMode):
    """Replaces `F.linear` wherever it is called, so hooks and adapters run as always."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.linear and not kwargs and all(kind in (Tensor, nn.Parameter) for kind in types):
            x, weight = args[:2]
            if weight.is_cpu and weight.ndim == 2 and x.dtype == weight.dtype and weight.element_size() == 2:
                return widened_linear(*args)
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


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN is faster than the BLAS behind `F.linear` on few rows, and on AMD's CPUs."""
    if not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product
