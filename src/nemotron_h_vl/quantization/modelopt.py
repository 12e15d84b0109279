"""Recognise ModelOpt's FP8 and NVFP4 exports by their scale tensors, and give a model the layers that hold them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nemotron_h_vl.quantization.linear import PackedLinear, ScaledLinear

ALGORITHMS = ("FP8", "NVFP4")
WEIGHT_SCALES = {"weight_scale", "weight_scale_2"}
UNUSED_SCALES = {"input_scale", "k_scale", "v_scale"}  # for activations and the cache; kept only to be saved again
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
DTYPES = FLOATS | {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}
WAY_OUT = f"Only ModelOpt's {' and '.join(ALGORITHMS)} exports load here; use one of those, or the BF16 checkpoint."


def is_another_library(quantization_config: Any) -> bool:
    """Whether config.json leaves the checkpoint to one of transformers' quantisers. Early exports name no method."""
    settings = dict(quantization_config or {})
    return not settings.get("quant_method", "modelopt").startswith("modelopt")


def read_settings(path: str | Path | None) -> dict[str, Any] | None:
    """The content of hf_quant_config.json, if it is there."""
    return json.loads(Path(path).read_text()) if path else None


def declared_algorithm(*settings: Mapping[str, Any] | None) -> str | None:
    """What config.json's `quantization_config` or hf_quant_config.json names. Refuses what cannot be decoded."""
    named: list[str | None] = [each.get("quantization", each).get("quant_algo") for each in settings if each]
    for algorithm in named:
        if algorithm not in (None, *ALGORITHMS):
            raise ValueError(f"The checkpoint is quantised with {algorithm}. {WAY_OUT}")
    return next(filter(None, named), None)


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
        if isinstance(module, nn.Linear) and (own := by_owner[name]):
            model.set_submodule(name, PackedLinear(module, own) if own & WEIGHT_SCALES else ScaledLinear(module, own))


def match_layout(model: nn.Module, stored: Mapping[str, tuple[str, list[int]]]) -> None:
    """Hold the files' dtypes and shapes to the empty model's, since loading would cast a packed tensor like any other.

    A scalar takes the float dtype that it is stored in, and may have shape (1,).
    """
    for owner, module in model.named_modules():
        frozen = getattr(module, "frozen", ())
        for name, tensor in module.named_parameters(recurse=False):
            if (path := f"{owner}.{name}") not in stored:
                if name in frozen:  # transformers overlooks these, which count as initialised
                    raise ValueError(f"The checkpoint has scales for {owner}, but no {name}. Download it again.")
                continue
            dtype, shape = stored[path]
            if name not in frozen:
                if dtype not in FLOATS:
                    raise ValueError(f"{path} is stored as {dtype}, but has no weight_scale beside it. {WAY_OUT}")
            elif not tensor.ndim and dtype in FLOATS and shape in ([], [1]):
                tensor.data = tensor.new_empty(shape, dtype=FLOATS[dtype])
            elif (DTYPES.get(dtype), shape) != (tensor.dtype, list(tensor.shape)):
                wanted = next(key for key, known in DTYPES.items() if known == tensor.dtype)
                raise ValueError(
                    f"{path} is {dtype} of shape {shape}, but should be {wanted} of shape {list(tensor.shape)}: a "
                    f"matrix with weight_scale_2 is NVFP4, and one with weight_scale alone is FP8. {WAY_OUT}"
                )


def freeze(model: nn.Module) -> None:
    """Loading makes every float tensor trainable."""
    for module in model.modules():
        for name in getattr(module, "frozen", ()):
            getattr(module, name).requires_grad_(False)
