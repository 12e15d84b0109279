"""Linear layers whose weights stay in FP8 or NVFP4."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nemotron_h_vl.hf.private import skip_initialization
from nemotron_h_vl.ops.packed_backends import PackedOps, select_packed_ops
from nemotron_h_vl.ops.packed_torch import GROUP


class ScaledLinear(nn.Linear):
    """A Linear that holds scales. They, and any other frozen tensor, change device with it but never dtype."""

    def __init__(self, linear: nn.Linear, scalars: Iterable[str]) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight = linear.weight
        self.bias = linear.bias
        self.frozen: list[str] = []
        for name in scalars:
            self._add_frozen(name, (), torch.float32)

    def _add_frozen(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        # Parameters, because buffers are not offloaded.
        empty = nn.Parameter(self.weight.new_empty(shape, dtype=dtype), requires_grad=False)
        skip_initialization(empty)
        setattr(self, name, empty)
        self.frozen.append(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        frozen = {id(getattr(self, name)) for name in self.frozen}

        def without_casting(tensor: Tensor) -> Tensor:
            if id(tensor) in frozen:
                sample = fn(tensor.new_empty(0))  # shows what `fn` does to a dtype and a device
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]
        return self


class PackedLinear(ScaledLinear):
    """NVFP4 if `weight_scale_2` is among the names of its scales, and otherwise FP8. The input is not quantised."""

    weight_scale: Tensor

    def __init__(self, linear: nn.Linear, scales: set[str]) -> None:
        rows, columns = linear.weight.shape
        is_nvfp4 = "weight_scale_2" in scales
        scalars = scales - {"weight_scale"} if is_nvfp4 else scales
        super().__init__(linear, sorted(scalars))
        self.format = "NVFP4" if is_nvfp4 else "FP8"
        if not is_nvfp4:
            self._add_frozen("weight", (rows, columns), torch.float8_e4m3fn)
        elif columns % GROUP:
            raise ValueError(f"An NVFP4 matrix has {columns} columns in this config, not a multiple of {GROUP}.")
        else:
            self._add_frozen("weight", (rows, columns // 2), torch.uint8)
            self._add_frozen("weight_scale", (rows, columns // GROUP), torch.float8_e4m3fn)

    def forward(self, x: Tensor) -> Tensor:
        ops = select_packed_ops(x)
        matrix = (self.weight, self.weight_scale, getattr(self, "weight_scale_2", None))
        if x.requires_grad:
            output: Tensor = PackedProduct.apply(ops, x, *matrix)
        else:
            output = ops.product(x, *matrix)
        return output if self.bias is None else output + self.bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


class PackedProduct(torch.autograd.Function):
    """x @ matrix.T. The backward pass reads the packed matrix again, where autograd would have kept it decoded."""

    @staticmethod
    def forward(ctx: Any, ops: PackedOps, x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(weight, scale, scale_2)
        return ops.product(x, weight, scale, scale_2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None, None]:
        return None, ctx.ops.input_gradient(gradient, *ctx.saved_tensors), None, None, None
