"""Quantise a language model's weights as they stream past, into the layout of NVIDIA's FP8 and NVFP4 checkpoints."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

from torch import Tensor, nn

from nemotron_h_vl.ops.packed_torch import GROUP
from nemotron_h_vl.quantization.encoding import encode, largest_magnitude
from nemotron_h_vl.quantization.modelopt import WEIGHTS_ONLY, Settings

NamedTensor = tuple[str, Tensor]

LAYERS = "language_model.backbone.layers."
FUSED = (".q_proj.weight", ".k_proj.weight", ".v_proj.weight")  # vLLM makes them one matrix, which has one scale


def projections(model: nn.Module) -> list[str]:
    """The layers that are packed: every projection of the language layers. A draft head is saved as it came."""
    return [name for name, _ in model.named_modules() if name.startswith(LAYERS) and name.endswith("_proj")]


def pack(tensors: Iterable[NamedTensor], layers: Collection[str], algorithm: str) -> Iterator[NamedTensor]:
    """`tensors` come in the model's order, in which the three matrices that are fused follow one another."""
    for _, group in groupby(tensors, key=_fused_name):
        members = dict(group)
        matrices = {name: tensor for name, tensor in members.items() if name.removesuffix(".weight") in layers}
        amax = max(map(largest_magnitude, matrices.values()), default=0.0)
        for name, tensor in members.items():
            if name in matrices:
                yield from _encode(name, tensor, algorithm, amax)
            else:
                yield name, tensor


def _fused_name(named: NamedTensor) -> str:
    """Their biases, if they have any, are in the group too."""
    name, _ = named
    owner = name.rpartition(".")[0]
    return owner.rpartition(".")[0] if f"{owner}.weight".endswith(FUSED) else name


def _encode(name: str, matrix: Tensor, algorithm: str, amax: float) -> Iterator[NamedTensor]:
    try:
        parts = encode(matrix, algorithm, amax)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    for part, tensor in parts.items():
        yield f"{name.removesuffix('.weight')}.{part}", tensor


def describe(algorithm: str, model: nn.Module) -> tuple[Settings, Settings]:
    """`quantization_config` for config.json, and the content of hf_quant_config.json.

    Both say "weights only". Told of plain FP8 or NVFP4, vLLM would quantise activations with scales that it never read.
    """
    whole = [name for name, _ in model.named_children() if name != "language_model"]
    if model.get_submodule("language_model").mtp is not None:
        whole.append("language_model.mtp")
    excluded = [*(f"{name}*" for name in whole), "language_model.lm_head", "*.conv1d"]
    shared: dict[str, object] = {"quant_algo": WEIGHTS_ONLY[algorithm]}
    if algorithm == "NVFP4":
        shared["group_size"] = GROUP
    in_config = {"quant_method": "modelopt", **shared, "ignore": excluded}
    quantization = {**shared, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    return in_config, {"producer": {"name": "nemotron-h-vl"}, "quantization": quantization}
