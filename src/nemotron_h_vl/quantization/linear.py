"""Linear layers whose weights stay in FP8 or NVFP4, and are decoded a block of rows at a time for each product."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.hf.private import skip_initialization

GROUP = 16  # NVFP4 columns that share a scale
# Weights decoded at a time. On a CPU they should stay in its cache; on a GPU each block costs kernel launches.
CPU_BLOCK = 2**20
GPU_BLOCK = 2**26
ROWS_FOR_A_PROMPT = 512  # every block reads the whole input, so a long input gets taller blocks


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
        if x.is_cuda:
            _warn_of_slowness()
        output: Tensor = PackedProduct.apply(x, self.weight, self.weight_scale, getattr(self, "weight_scale_2", None))
        return output if self.bias is None else output + self.bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


class PackedProduct(torch.autograd.Function):
    """x @ matrix.T. The backward pass decodes the matrix again, where autograd would have kept every block."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale, scale_2)
        flat = _as_operand(x)
        output = x.new_empty(*x.shape[:-1], len(weight))
        for rows, block in _decode_blocks(weight, scale, scale_2, flat):
            output.view(-1, len(weight))[:, rows] = F.linear(flat, block)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, scale, scale_2 = ctx.saved_tensors
        flat = _as_operand(gradient)
        total = flat.new_zeros(())
        for rows, block in _decode_blocks(weight, scale, scale_2, flat):
            total = total + flat[:, rows] @ block
        input_gradient = total.view(*gradient.shape[:-1], -1).to(gradient.dtype)
        return input_gradient, None, None, None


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


@functools.cache
def _warn_of_slowness() -> None:
    warnings.warn(
        "FP8 and NVFP4 weights are decoded for every product, which saves memory but is slower than bfloat16 on a "
        "GPU. For speed, load the BF16 checkpoint, or serve this one with vLLM.",
        stacklevel=1,
    )
