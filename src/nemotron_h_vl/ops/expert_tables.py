"""Where one projection of all a layer's experts lies in memory, so that a kernel can choose among them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes; the kernels read so many at once


class Matrix(NamedTuple):
    """As in `packed_torch`, or a plain matrix without scales."""

    weight: Tensor
    scale: Tensor | None = None
    scale_2: Tensor | None = None

    @property
    def format(self) -> str:
        if self.scale is None:
            return "plain"
        return "FP8" if self.scale_2 is None else "NVFP4"

    @property
    def is_addressable(self) -> bool:
        tensors = [self.weight] if self.scale is None or self.scale_2 is None else [self.weight, self.scale]
        return all(tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0 for tensor in tensors)


class ExpertTable(NamedTuple):
    """Each tensor has an entry for each expert. The table does not keep the matrices alive."""

    format: str
    rows: int
    addresses: Tensor
    scale_addresses: Tensor | None  # of NVFP4's block scales
    factors: Tensor | None  # a packed matrix's scalar scale, in float32


def make_table(matrices: Sequence[Matrix]) -> ExpertTable:
    """They have to be addressable, and alike in format, shape and device."""
    first = matrices[0]
    scales = [matrix.scale for matrix in matrices if matrix.scale is not None]
    scales_2 = [matrix.scale_2 for matrix in matrices if matrix.scale_2 is not None]
    addresses = _addresses_of([matrix.weight for matrix in matrices])
    scale_addresses = _addresses_of(scales) if scales_2 else None
    factors = torch.hstack(scales_2 or scales).float() if scales else None
    return ExpertTable(first.format, len(first.weight), addresses, scale_addresses, factors)


def _addresses_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)
