"""When processes must all make the same calls of a module, whatever their batches hold, or else hang."""

import torch
import torch.distributed as dist
from torch import nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled


def is_sharded(module: nn.Module) -> bool:
    """Then every call gathers weights from all the processes."""
    return getattr(module, "_is_fsdp_managed_module", False) or is_deepspeed_zero3_enabled()


def in_lockstep(*modules: nn.Module) -> bool:
    """Sharded, or trained by several processes, each of which waits for the others' gradients."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for module in modules for p in module.parameters())
    return is_trained or any(map(is_sharded, modules))
