"""A layer's experts as kernels see them: matrices at addresses, in place of modules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nemotron_h_vl.decoding.capturable import has_global_hook, has_hook
from nemotron_h_vl.hybrid.mlp import MLP
from nemotron_h_vl.ops.expert_tables import ExpertTable, Matrix, make_table
from nemotron_h_vl.ops.experts_cuda import find_obstacle

PROJECTIONS = ("up_proj", "down_proj")
READABLE_LAYERS = ("Linear", "ScaledLinear", "PackedLinear")
TENSORS = ("weight", "weight_scale", "weight_scale_2")


def table_of(experts: nn.ModuleList, projection: str) -> ExpertTable:
    return make_table([_matrix_of(getattr(expert, projection)) for expert in experts])


def matrices_of(experts: Iterable[nn.Module]) -> list[tuple[Matrix, Matrix]] | None:
    """Each one's two matrices. None if calling one would do more than multiply by them, as under a hook or adapter."""
    if has_global_hook():
        return None
    matrices = []
    for expert in experts:
        if type(expert) is not MLP:
            return None
        up = expert.up_proj
        down = expert.down_proj
        if not (_is_readable(up) and _is_readable(down)) or any(map(has_hook, (expert, up, expert.activation, down))):
            return None
        matrices.append((_matrix_of(up), _matrix_of(down)))
    return matrices


def find_obstacle_in_experts(experts: nn.ModuleList, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot stand in for these experts on an input of this dtype, as the start of a sentence."""
    for projection in PROJECTIONS:
        layers = [getattr(expert, projection) for expert in experts]
        if not all(map(_is_readable, layers)):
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


def _is_readable(layer: nn.Module) -> bool:
    is_known = isinstance(layer, nn.Linear) and type(layer).__name__ in READABLE_LAYERS
    return is_known and layer.bias is None


def _matrix_of(layer: nn.Module) -> Matrix:
    tensors: dict[str, Any] = layer._parameters  # far quicker than its attributes
    return Matrix(*(tensors[name] for name in TENSORS if name in tensors))
