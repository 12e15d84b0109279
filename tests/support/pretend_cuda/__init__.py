"""CPU tensors that claim to be on a GPU, so that the code for GPUs runs without one.

The values are real. Mixing devices is an error, every launch and every wait for the device is noted, and a CUDA graph
is recorded and replayed by address. Kernels, speed, autocast and the backward pass are not imitated.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from support.pretend_cuda.device import Activity, Event, Stream, on_stream, this_thread
from support.pretend_cuda.functions import Functions
from support.pretend_cuda.graph import Graph
from support.pretend_cuda.operations import Operations
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import _disable_current_modes

from nemotron_h_vl.ops.mamba_backends import MambaOps


@contextmanager
def pretend_cuda():
    """Inside it, `.to("cuda")` works. Gives the `Activity`."""
    activity = Activity()
    replacements = {
        "torch.Event": Event,
        "torch.backends.cuda.is_flash_attention_available": lambda: True,
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.Stream": Stream,
        "torch.cuda.current_stream": lambda device=None: this_thread.stream,
        "torch.cuda.device": lambda device: nullcontext(),
        "torch.cuda.empty_cache": lambda: None,
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch.cuda.is_current_stream_capturing": lambda: this_thread.capture is not None,
        "torch.cuda.stream": on_stream,
        "transformers.modeling_utils.caching_allocator_warmup": lambda *args: None,
        "nemotron_h_vl.hybrid.mamba.select_ops": lambda backend, device_type: MambaOps(),
        "nemotron_h_vl.layers.causal_attention.causal_lower_right": _causal_lower_right,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(pretend_in_this_thread(activity))
        yield activity


@contextmanager
def pretend_in_this_thread(activity):
    """torch's modes hold for one thread, so a thread that starts inside `pretend_cuda` needs this."""
    this_thread.activity = activity
    with Functions(), Operations():
        yield


def _causal_lower_right(*sizes):
    """torch cannot make this subclass of `Tensor` under a dispatch mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return causal_lower_right(*sizes)
