"""Checkpoints in ModelOpt's FP8 and NVFP4 layouts, written without the model's code."""

import json

import torch
from safetensors.torch import save_file
from support import checkpoints, text_checkpoints

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def quantize(matrix, algorithm):
    """A matrix's tensors, and the values that they stand for."""
    if algorithm == "FP8":
        scale = matrix.abs().max() / 448
        codes = (matrix / scale).to(FP8)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale
    groups, scale_2 = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / (6 * 448)
    scale = (groups.abs().amax(2) / (6 * scale_2)).to(FP8)
    step = scale.float()[..., None] * scale_2
    codes = ((groups / step)[..., None] - FP4).abs().argmin(3)
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(1).byte()
    return {"weight": pairs, "weight_scale": scale, "weight_scale_2": scale_2}, (FP4[codes] * step).flatten(1)


def make_export(algorithm):
    """The tensors of an export, and a plain model with the same values. One attention layer is not quantised."""
    plain, tensors = checkpoints.make_model(), {}
    for name, values in plain.state_dict().items():
        tensors[name], owner = values.clone(), name.removesuffix(".weight")
        if owner.endswith("_proj") and ".6." not in owner:
            packed, decoded = quantize(values, algorithm)
            tensors |= {f"{owner}.{key}": t for key, t in (packed | {"input_scale": torch.tensor(0.0123)}).items()}
            values.copy_(decoded)
        if owner.endswith(("k_proj", "v_proj")):
            tensors[f"{owner}.{owner[-6]}_scale"] = torch.tensor([0.0456])
    return tensors, plain


def make_mixed_export(sizes):
    """The tensors of a text-only export, their hf_quant_config.json, and a plain model with the same values."""
    plain = text_checkpoints.make_model(sizes)
    return *pack_as_nano_omni(plain), plain


def pack_as_nano_omni(plain):
    """The routed experts in NVFP4, and Mamba's and the shared experts' matrices in FP8. `plain` gets their values."""
    tensors, layers = {}, {}
    for name, values in plain.state_dict().items():
        tensors[name], owner = values.clone(), name.removesuffix(".weight")
        if "backbone." in owner and owner.endswith(("up_proj", "down_proj", "in_proj", "out_proj")):
            algorithm = "NVFP4" if ".experts." in owner else "FP8"
            layers[owner] = {"quant_algo": algorithm}
            packed, decoded = quantize(values, algorithm)
            tensors |= {f"{owner}.{key}": t for key, t in (packed | {"input_scale": torch.tensor(0.0123)}).items()}
            values.copy_(decoded)
    return tensors, {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


def settings(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "exclude_modules": ["x*"]}}


def write(folder, tensors, in_config=None, beside=None, sharded=False):
    config = checkpoints.make_config()
    if in_config:
        config.quantization_config = in_config
    checkpoints.write_published(folder, config, tensors)
    if beside:
        (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    if sharded:  # with a matrix and its scales in different files
        (folder / "model.safetensors").unlink()
        places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
        for file in set(places.values()):
            save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
