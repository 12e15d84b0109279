"""Write an FP8 or NVFP4 checkpoint with random weights, in ModelOpt's layout."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronH_Nano_VL_V2_Config

SHARD_BYTES = 10**9
NVFP4_GROUP = 16  # columns that share a scale
CODE_RMS = 2.93  # of uniformly drawn 4-bit codes
SCALE_RMS = 280  # of block scales uniform in [64, 448]


def write_packed(folder: Path, config: NemotronH_Nano_VL_V2_Config, algorithm: str, device: torch.device) -> None:
    """`algorithm` is "FP8" or "NVFP4". The numbers are drawn on `device`, and only one shard is held at a time."""
    config.save_pretrained(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    torch.manual_seed(0)
    weight_map = {}
    for number, shard in enumerate(_shards(_draw_tensors(config, algorithm, device)), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file)
        weight_map.update(dict.fromkeys(shard, file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    yield shard


def _draw_tensors(
    config: NemotronH_Nano_VL_V2_Config, algorithm: str, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Every matrix keeps its input's size, and every vector but a bias is one, so that activations stay finite."""
    draw_matrix = {"FP8": draw_fp8, "NVFP4": draw_nvfp4}[algorithm]
    with torch.device("meta"):
        empty_model = NemotronH_Nano_VL_V2(config)
    for name, empty in empty_model.state_dict().items():
        if name.endswith("_proj.weight"):
            layer = name.removesuffix(".weight")
            for part, tensor in draw_matrix(*empty.shape, device).items():
                yield f"{layer}.{part}", tensor
            yield f"{layer}.input_scale", torch.tensor(1.0)
        elif empty.ndim == 1:
            value = 0.0 if name.endswith("bias") else 1.0
            yield name, torch.full(empty.shape, value, dtype=torch.bfloat16)
        else:
            tensor = torch.empty(empty.shape, dtype=torch.bfloat16, device=device)
            yield name, tensor.normal_(std=empty.shape[-1] ** -0.5)


def draw_fp8(rows: int, columns: int, device: torch.device) -> dict[str, Tensor]:
    weight = torch.randn(rows, columns, device=device)
    return {"weight": weight.to(torch.float8_e4m3fn), "weight_scale": torch.tensor(columns**-0.5)}


def draw_nvfp4(rows: int, columns: int, device: torch.device) -> dict[str, Tensor]:
    code_pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
    block_scales = torch.empty(rows, columns // NVFP4_GROUP, device=device).uniform_(64, 448)
    return {
        "weight": code_pairs,
        "weight_scale": block_scales.to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1 / (CODE_RMS * SCALE_RMS * columns**0.5)),
    }
