"""When processes must all make the same calls of a module, whatever their batches hold, or else hang."""

import torch
import torch.distributed as dist
from torch import nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled


def is_sharded(module: nn.Module) -> bool:
    """Then every call gathers weights from all the processes."""
    return getattr(module, "_is_fsdp_managed_module", False) or is_deepspeed_zero3_enabled()


def is_distributed(*modules: nn.Module) -> bool:
    """Sharded, or trained by several processes, each of which waits for the others' gradients."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    if any(is_sharded(module) for module in modules):
        return True
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)
