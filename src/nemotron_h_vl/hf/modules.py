"""What a layer needs from transformers: the attention that a config chose, and activations by name."""

from collections.abc import Callable
from functools import partial

from timm.layers.activations import QuickGELU
from torch import nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

# On a GPU, transformers replaces its own classes for these with kernels that it downloads, unasked.
LOCAL_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_python": nn.GELU,
    "gelu_fast": partial(nn.GELU, "tanh"),
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_python_tanh": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "quick_gelu": QuickGELU,
    "silu": nn.SiLU,
}


def make_activation(name: str) -> nn.Module:
    """By transformers' name for it."""
    if name in LOCAL_ACTIVATIONS:
        return LOCAL_ACTIVATIONS[name]()
    activation: nn.Module = ACT2FN[name]
    return activation


def attention_implementation(config: PreTrainedConfig) -> str:
    """Such as "sdpa", "eager" or "flash_attention_2"."""
    return config._attn_implementation or "eager"


def option_or(option: bool | None, default: bool | None) -> bool:
    """In a `forward`, None leaves a switch to the config."""
    return bool(default if option is None else option)


class BaseModelView(nn.Module):
    """For a `base_model` that is no `PreTrainedModel`. transformers reads these plans from it."""

    _tp_plan = None
    _pp_plan = None
