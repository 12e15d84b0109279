"""transformers' own models, at the sizes of ours."""

import importlib
from typing import Any

import torch
import transformers

from nemotron_h_vl.ops import mamba_cuda

SIZES = ("vocab_size", "hidden_size", "hybrid_override_pattern", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "head_dim", "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups")


def language_peer(model: Any) -> Any:
    """`nemotron_h` on the very tensors of our language model, and on a GPU on the same kernels."""
    if model.device.type == "cuda":
        mamba_cuda.missing_packages()  # makes mamba_ssm importable without its compiled part
    modeling = importlib.import_module("transformers.models.nemotron_h.modeling_nemotron_h")
    config = transformers.NemotronHConfig(**{name: getattr(model.config, name) for name in SIZES})
    with torch.device("meta"):
        peer = modeling.NemotronHForCausalLM._from_config(config, dtype=model.dtype)
    weights = {name.replace("backbone.", "model."): tensor for name, tensor in model.state_dict().items()}
    peer.load_state_dict(weights, assign=True)
    return peer.eval()


def tower_peer(tower: Any) -> Any:
    width, depth, heads, mlp_width = tower.config.sizes
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    prefix = {"num_cls_tokens": 4, "num_registers": tower.config.num_prefix_tokens - 4}
    config = transformers.RadioConfig(**sizes, **prefix, mlp_ratio=mlp_width / width)
    with tower.device:
        peer = transformers.RadioModel._from_config(config, dtype=tower.dtype).eval()
    peer.make_preprocessor_external()
    return peer
