"""Quantise a model in memory."""

import copy
from collections.abc import Callable

from torch import nn

from nemotron_h_vl.quantization.encoding import encode
from nemotron_h_vl.quantization.linear import PackedLinear

# "FP8" or "NVFP4" for all projections, or a function from a projection's name to either, or to None.
Algorithm = str | Callable[[str], str | None]


def as_in_nano_omni(name: str) -> str | None:
    """NVIDIA's export has the routed experts in NVFP4, and 98 matrices in FP8. These are 92 of them."""
    if ".experts." in name:
        return "NVFP4"
    return "FP8" if name.endswith(("in_proj", "out_proj", "up_proj", "down_proj")) else None


def packed_copy(model: nn.Module, algorithm: Algorithm) -> nn.Module:
    """It shares all other tensors with the model."""
    shared = {id(tensor): tensor for tensor in model.parameters()}
    packed = copy.deepcopy(model, shared)
    pack_in_place(packed, algorithm)
    return packed


def pack_in_place(model: nn.Module, algorithm: Algorithm) -> None:
    for name in [name for name, _ in model.named_modules() if name.endswith("_proj")]:
        layer = model.get_submodule(name)
        own_algorithm = algorithm(name) if callable(algorithm) else algorithm
        if own_algorithm and isinstance(layer, nn.Linear):
            tensors = encode(layer.weight.detach(), own_algorithm)
            packed_layer = PackedLinear(layer, set(tensors) - {"weight"}).train(layer.training)
            packed_layer.load_state_dict(layer.state_dict() | tensors)
            model.set_submodule(name, packed_layer)
