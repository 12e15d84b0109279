"""transformers' own models, at the sizes of ours."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from nemotron_h_vl.hybrid.configuration_nemotron_h import EXPERT_KEYS
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.ops import mamba_cuda
from nemotron_h_vl.radio.modeling_radio import RADIOModel

SIZES = (
    "vocab_size",
    "hidden_size",
    "hybrid_override_pattern",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "mamba_num_heads",
    "mamba_head_dim",
    "ssm_state_size",
    "n_groups",
)
CLASS_TOKENS = 4


def language_peer(
    model: NemotronHForCausalLM, stacks: Mapping[str, Tensor] | None = None, **options: Any
) -> PreTrainedModel:
    """`nemotron_h` on the very tensors of our language model, and on a GPU on the same kernels.

    `stacks` has each projection of the routed experts as one tensor, for all the layers.
    """
    if model.device.type == "cuda":
        mamba_cuda.missing_packages()  # makes mamba_ssm importable without its compiled part
    # Imported only now, because it looks for the kernels at import.
    modeling = importlib.import_module("transformers.models.nemotron_h.modeling_nemotron_h")
    sizes = {name: getattr(model.config, name) for name in (SIZES + EXPERT_KEYS if stacks else SIZES)}
    config = transformers.NemotronHConfig(**sizes)
    with torch.device("meta"):
        peer = modeling.NemotronHForCausalLM._from_config(config, dtype=model.dtype, **options)
    weights = {name.replace("backbone.", "model."): tensor for name, tensor in model.state_dict().items()}
    for projection, stack in (stacks or {}).items():
        weights |= {name: stack for name in peer.state_dict() if name.endswith(f".experts.{projection}")}
    peer.load_state_dict({name: weights[name] for name in peer.state_dict()}, assign=True)
    return peer.eval()


def vision_peer(encoder: RADIOModel) -> PreTrainedModel:
    width, depth, heads, mlp_width = encoder.config.sizes
    config = transformers.RadioConfig(
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        mlp_ratio=mlp_width / width,
        num_cls_tokens=CLASS_TOKENS,
        num_registers=encoder.config.num_prefix_tokens - CLASS_TOKENS,
    )
    with encoder.device:
        peer = transformers.RadioModel._from_config(config, dtype=encoder.dtype).eval()
    peer.make_preprocessor_external()
    return peer
