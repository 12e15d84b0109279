"""A layer's experts as the kernels of a CUDA graph see them: matrices at addresses, in place of modules."""

import torch
from torch import nn

from nemotron_h_vl.ops.expert_tables import ExpertTable, Matrix, make_table
from nemotron_h_vl.ops.experts_cuda import find_obstacle

PROJECTIONS = ("up_proj", "down_proj")
READABLE_LAYERS = ("Linear", "ScaledLinear", "PackedLinear")
TENSORS = ("weight", "weight_scale", "weight_scale_2")


def table_of(experts: nn.ModuleList, projection: str) -> ExpertTable:
    return make_table([_matrix_of(getattr(expert, projection)) for expert in experts])


def find_obstacle_in_experts(experts: nn.ModuleList, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot stand in for these experts on an input of this dtype, as the start of a sentence."""
    for projection in PROJECTIONS:
        layers = [getattr(expert, projection) for expert in experts]
        if not all(isinstance(layer, nn.Linear) and type(layer).__name__ in READABLE_LAYERS for layer in layers):
            return "The routed experts have adapters that are not merged, or are quantised by another library"
        matrices = [_matrix_of(layer) for layer in layers]
        first = matrices[0]
        for matrix in matrices:
            has_dtype = matrix.format != "plain" or matrix.weight.dtype == dtype
            if not (matrix.format == first.format and has_dtype and matrix.is_addressable):
                return "A layer's routed experts differ in format or dtype, or are not contiguous and aligned"
        reason = find_obstacle(first.weight.device, dtype, first.format)
        if reason is not None:
            return f"The routed experts have to run in torch ({reason})"
    return None


def _matrix_of(layer: nn.Module) -> Matrix:
    tensors = dict(layer.named_parameters(recurse=False))
    return Matrix(*(tensors[name] for name in TENSORS if name in tensors))
