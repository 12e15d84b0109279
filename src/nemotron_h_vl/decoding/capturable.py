"""Whether a step can be captured, and whether a graph still stands for it. Both are decided beforehand, because a
failed capture cannot be recovered from, and a stale graph gives plausible wrong tokens.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemotron_h_vl.hf.distributed import is_sharded

OWN_PACKAGE = __name__.partition(".")[0]
# Layers from these modules never read a value on the host, and keep their settings in plain attributes.
KNOWN_MODULES = (
    f"{OWN_PACKAGE}.",
    "torch.nn.",
    "timm.layers.",
    "transformers.activations",
    "peft.tuners.lora.",
    "bitsandbytes.nn.",
)
KNOWN_TENSORS = ("Parameter", "Tensor", "Params4bit")
PLAIN_VALUES = (bool, int, float, str, tuple, list, set, dict)
TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def find_placement_obstacle(modules: Sequence[nn.Module]) -> str | None:
    devices = {tensor.device for module in modules for tensor in tensors_of(module)}
    if len(devices) > 1 or torch.device("meta") in devices or any(is_sharded(module) for module in modules):
        return "The language model is not on one GPU"
    return None


def find_obstacle(modules: Sequence[nn.Module]) -> str | None:
    """Why a step through these modules cannot be captured, as the start of a sentence."""
    placement = find_placement_obstacle(modules)
    if placement is not None:
        return placement
    if has_global_hook():
        return "A hook is registered for all modules"
    for module in modules:
        obstacle = _obstacle_in(module)
        if obstacle is not None:
            return obstacle
    return None


def _obstacle_in(module: nn.Module) -> str | None:
    kind = type(module)
    if kind.__name__ == "Linear8bitLt":
        return "bitsandbytes' 8-bit layers wait for the device"
    if not kind.__module__.startswith(KNOWN_MODULES):
        return f"A layer is a {kind.__module__}.{kind.__name__}, which may wait for the device"
    for tensor in tensors_of(module):
        if type(tensor).__name__ not in KNOWN_TENSORS:
            return f"A weight is a {type(tensor).__name__}, which may wait for the device"
    if has_hook(module):
        return "A layer has a hook, as PEFT's adapter_names also adds, and a graph would skip it"
    heeds_mode = kind.__module__.startswith(f"{OWN_PACKAGE}.") or isinstance(module, nn.Dropout)
    if module.training and heeds_mode:
        return "The model is in training mode, which model.eval() ends"
    if hasattr(kind, "find_graph_obstacle"):
        obstacle: str | None = kind.find_graph_obstacle(module)
        return obstacle
    return None


def has_global_hook() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def has_hook(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or _has_other_forward(module)


def _has_other_forward(module: nn.Module) -> bool:
    if type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook":
        return False  # accelerate's, which has nothing to move while every weight is on one GPU
    return getattr(module.forward, "__func__", None) is not type(module).forward


def fingerprint(modules: Sequence[nn.Module], config: PreTrainedConfig) -> list[object]:
    """All that a graph has built in. The values of the weights are not: it reads them afresh."""
    return [_settings_of(config), _settings_of_torch(), *(_describe(module) for module in modules)]


def _describe(module: nn.Module) -> object:
    """Its settings include which LoRA adapters are active, merged or disabled, and their scales."""
    tensors = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors_of(module)]
    return weakref.ref(module), tensors, _settings_of(module)


def _settings_of(owner: object) -> str:
    attributes = [item for item in vars(owner).items() if item[0] not in TORCHS_ATTRIBUTES]
    return repr([(name, value) for name, value in attributes if isinstance(value, PLAIN_VALUES)])


def _settings_of_torch() -> object:
    backends = torch.backends.cuda
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        backends.matmul.fp32_precision,
        backends.matmul.allow_bf16_reduced_precision_reduction,
        backends.matmul.allow_fp16_reduced_precision_reduction,
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
    )
