"""Quantise a model in memory."""

import copy

from torch import nn

from nemotron_h_vl.quantization.encoding import encode
from nemotron_h_vl.quantization.linear import PackedLinear


def packed_copy(model: nn.Module, algorithm: str) -> nn.Module:
    """Its projections are "FP8" or "NVFP4". It shares all other tensors with the model."""
    shared = {id(tensor): tensor for tensor in model.parameters()}
    packed = copy.deepcopy(model, shared)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            tensors = encode(layer.weight.detach(), algorithm)
            packed_layer = PackedLinear(layer, set(tensors) - {"weight"})
            packed_layer.load_state_dict(layer.state_dict() | tensors)
            packed.set_submodule(name, packed_layer)
    return packed
