"""Tell whether a model still computes what it did when a cache was filled."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemotron_h_vl.decoding.capturable import KNOWN_TENSORS, fingerprint, tensors_of

SAMPLES_PER_AXIS = 8


def model_state(model: PreTrainedModel) -> object:
    """Changes with the modules, their settings, hooks and mode, and the weights' place, dtype and values.

    The settings include which adapters are active, merged or disabled.
    """
    modules = list(model.modules())
    tensors = [tensor for module in modules for tensor in tensors_of(module)]
    return (
        fingerprint(modules, model.config),
        [_mode_and_hooks(module) for module in modules],
        [tensor._version for tensor in tensors if not tensor.is_inference()],  # counts the writes in place
        _sample_values(tensors),
        torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type),
    )


def _mode_and_hooks(module: nn.Module) -> object:
    return module.training, list(module._forward_pre_hooks), list(module._forward_hooks)


def _sample_values(tensors: Sequence[Tensor]) -> list[bytes]:
    """torch does not count a write through `.data`, or by an optimizer's own kernel. Reading all would take seconds."""
    by_device: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor).__name__ in KNOWN_TENSORS and not tensor.is_meta:
            lattice = tuple(slice(None, None, max(1, size // SAMPLES_PER_AXIS)) for size in tensor.shape)
            sample = tensor.data[lattice].clone(memory_format=torch.contiguous_format)
            by_device[tensor.device].append(sample.flatten().view(torch.uint8))
    return [torch.cat(samples).cpu().numpy().tobytes() for samples in by_device.values()]
