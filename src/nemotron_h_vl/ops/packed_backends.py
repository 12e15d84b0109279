"""Choose the products with an FP8 or NVFP4 matrix: kernels where they can run, and plain torch elsewhere."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nemotron_h_vl.ops.packed_torch import input_gradient, product

# `packed_torch` defines each operation, and gives the shapes.
Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class PackedOps:
    """A back end. Whatever it does not replace runs in plain torch."""

    product: Product = product
    input_gradient: Product = input_gradient


def select_packed_ops(x: Tensor) -> PackedOps:
    """The operations for this input."""
    if x.is_cuda:
        _warn_of_slowness()
    return PackedOps()


@functools.cache
def _warn_of_slowness() -> None:
    warnings.warn(
        "FP8 and NVFP4 weights are decoded for every product, which saves memory but is slower than bfloat16 on a "
        "GPU. For speed, load the BF16 checkpoint, or serve this one with vLLM.",
        stacklevel=1,
    )
