"""Choose the products with an FP8 or NVFP4 matrix: kernels where they can run, and plain torch elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemotron_h_vl.ops.packed_cuda import input_gradient as input_gradient_on_cuda
from nemotron_h_vl.ops.packed_cuda import product as product_on_cuda
from nemotron_h_vl.ops.packed_native import exact_product, inference_product
from nemotron_h_vl.ops.packed_torch import input_gradient, product

# `packed_torch` defines each operation, and gives the shapes.
Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class PackedOps:
    """A back end. Whatever it does not replace runs in plain torch."""

    product: Product = product
    input_gradient: Product = input_gradient


CPU_TRAINING = PackedOps(exact_product)
CPU_INFERENCE = PackedOps(inference_product)


def select_packed_ops(x: Tensor) -> PackedOps:
    """The operations for this input."""
    if x.is_cpu:
        return CPU_TRAINING if torch.is_grad_enabled() else CPU_INFERENCE
    if x.is_cuda:
        return PackedOps(product_on_cuda, input_gradient_on_cuda)
    return PackedOps()
