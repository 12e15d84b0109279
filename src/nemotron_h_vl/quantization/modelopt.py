"""Recognise ModelOpt's FP8 and NVFP4 exports by their scale tensors, and give a model the layers that hold them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nemotron_h_vl.quantization.headers import FilePath, Header, read_json
from nemotron_h_vl.quantization.linear import PackedLinear, ScaledLinear

Settings = Mapping[str, Any]  # JSON: config.json's `quantization_config`, or all of hf_quant_config.json

SETTINGS_FILE = "hf_quant_config.json"
ALGORITHMS = ("FP8", "NVFP4")
# The names of the same layouts in an export that has no scales for the activations.
WEIGHTS_ONLY = {"FP8": "W8A16_FP8", "NVFP4": "W4A16_NVFP4"}
MIXED = "MIXED_PRECISION"  # the settings then name an algorithm for each layer
WEIGHT_SCALES = {"weight_scale", "weight_scale_2"}
UNUSED_SCALES = {"input_scale", "k_scale", "v_scale"}  # for activations and the cache; kept only to be saved again
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
DTYPES = FLOATS | {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
WAY_OUT = f"Only ModelOpt's {' and '.join(ALGORITHMS)} exports load here; use one of those, or the BF16 checkpoint."


def is_another_library(quantization_config: Settings | None) -> bool:
    """Whether config.json leaves the checkpoint to one of transformers' quantizers. Early exports name no method."""
    settings = dict(quantization_config or {})
    return not settings.get("quant_method", "modelopt").startswith("modelopt")


def read_settings(path: FilePath | None) -> Settings | None:
    """The content of hf_quant_config.json, if it is there."""
    return read_json(path) if path else None


def declared_algorithm(*descriptions: Settings | None) -> str | None:
    """What config.json's `quantization_config` or hf_quant_config.json names. Refuses what cannot be decoded."""
    declared: str | None = None
    for settings in filter(None, descriptions):
        algorithm = settings.get("quantization", settings).get("quant_algo")
        if algorithm == MIXED:
            declared_layers(settings)
        elif algorithm is not None:
            algorithm = _layout_of(algorithm, "The checkpoint")
        declared = declared or algorithm
    return declared


def declared_layers(*descriptions: Settings | None) -> dict[str, str]:
    """The algorithm of each layer that a `MIXED` export lists."""
    layers: dict[str, str] = {}
    for settings in filter(None, descriptions):
        listed = settings.get("quantization", settings).get("quantized_layers") or {}
        if not (isinstance(listed, dict) and all(isinstance(entry, dict) for entry in listed.values())):
            raise ValueError("The checkpoint's quantized_layers must map each layer's name to its settings.")
        layers |= {name: _layout_of(entry.get("quant_algo"), name) for name, entry in listed.items()}
    return layers


def _layout_of(algorithm: object, subject: str) -> str:
    for layout, weights_only in WEIGHTS_ONLY.items():
        if algorithm in (layout, weights_only):
            return layout
    raise ValueError(f"{subject} is quantised with {algorithm}. {WAY_OUT}")


def find_scales(names: Iterable[str]) -> list[str]:
    scales = []
    for name in names:
        if name.endswith("pre_quant_scale"):
            raise ValueError(f"The checkpoint has {name}, so it is quantised with AWQ or SmoothQuant. {WAY_OUT}")
        if name.rpartition(".")[2] in WEIGHT_SCALES | UNUSED_SCALES:
            scales.append(name)
    return scales


def make_room(model: nn.Module, scales: Iterable[str]) -> None:
    """Replace each Linear that these tensors belong to. A scale of anything else is left without a place."""
    by_owner = defaultdict(set)
    for name in scales:
        owner, _, scale = name.rpartition(".")
        by_owner[owner].add(scale)
    for name, module in list(model.named_modules()):
        own = by_owner[name]
        if not (own and isinstance(module, nn.Linear)):
            continue
        layer_class = PackedLinear if own & WEIGHT_SCALES else ScaledLinear
        model.set_submodule(name, layer_class(module, own))


def match_layout(model: nn.Module, headers: Mapping[str, Header]) -> None:
    """Hold the files' dtypes and shapes to the empty model's: loading would cast a packed tensor like any other."""
    for owner, module in model.named_modules():
        frozen = getattr(module, "frozen", ())
        for name, tensor in module.named_parameters(recurse=False):
            path = f"{owner}.{name}"
            header = headers.get(path)
            if name in frozen:
                if header is None:  # transformers overlooks these, which count as initialised
                    raise ValueError(f"The checkpoint has scales for {owner}, but no {name}. Download it again.")
                _match_frozen(path, tensor, header)
            elif header is not None and header.dtype not in FLOATS:
                raise ValueError(f"{path} is stored as {header.dtype}, but has no weight_scale beside it. {WAY_OUT}")


def _match_frozen(path: str, tensor: Tensor, header: Header) -> None:
    """A scalar takes the float dtype that it is stored in, and may have shape (1,)."""
    if tensor.ndim == 0 and header.dtype in FLOATS and header.shape in ([], [1]):
        tensor.data = tensor.new_empty(header.shape, dtype=FLOATS[header.dtype])
        return
    wanted = Header(DTYPE_NAMES[tensor.dtype], list(tensor.shape))
    if header != wanted:
        raise ValueError(
            f"{path} is {header.dtype} of shape {header.shape}, but should be {wanted.dtype} of shape {wanted.shape}: "
            f"a matrix with weight_scale_2 is NVFP4, and one with weight_scale alone is FP8. {WAY_OUT}"
        )


def freeze(model: nn.Module) -> None:
    """Loading makes every float tensor trainable."""
    for module in model.modules():
        for name in getattr(module, "frozen", ()):
            getattr(module, name).requires_grad_(False)
