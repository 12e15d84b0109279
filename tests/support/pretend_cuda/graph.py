"""A CUDA graph: capturing computes nothing, and a replay repeats the same operations on the same addresses."""

import weakref
from contextlib import contextmanager

import torch
from support.pretend_cuda.device import CPU, DEFAULT_STREAM, device_of, this_thread
from support.pretend_cuda.operations import run, tensors_in
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

NAN_BYTE = 255


class Address:
    """What a kernel has of a tensor: a pointer, which keeps nothing alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self):
        storage = self.storage()
        if storage is None:
            raise RuntimeError("CUDA error: the graph uses memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    def __init__(self):
        self.kernels = []
        self.pool = []  # the storages that were allocated during the capture
        self.overwritten = []

    def capture_begin(self, capture_error_mode="global"):
        if this_thread.stream == DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.stream = this_thread.stream
        this_thread.capture = self

    def save_what_is_overwritten(self, operation, args, options):
        """The operations do run, to give their shapes, and `capture_end` undoes them."""
        if torch.Tag.inplace_view in operation.tags:
            return
        parameters = operation._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | options
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                for tensor in tensors_in(values.get(parameter.name)):
                    self.overwritten.append((tensor.detach(), tensor.clone()))

    def record(self, operation, args, options, output, made):
        self.pool += [tensor.untyped_storage() for tensor in made]
        operands = tree_map_only(Tensor, _as_operand, (args, options, output if made else ()))
        self.kernels.append((operation, operands))

    def capture_end(self):
        this_thread.capture = None
        with _really_on_the_cpu():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
            for storage in self.pool:
                storage.fill_(NAN_BYTE)
        self.overwritten = []

    def replay(self):
        this_thread.activity.launches.append("graph")
        with _really_on_the_cpu():
            for operation, operands in self.kernels:
                args, options, outputs = tree_map_only(Address, Address.read, operands)
                results = run(operation, args, options)
                for output, result in zip(tensors_in(outputs), tensors_in(results), strict=False):
                    output.copy_(result)


def _as_operand(tensor):
    """A scalar on the host is built into the graph as it is now."""
    return tensor.clone() if device_of(tensor) == CPU else Address(tensor)


@contextmanager
def _really_on_the_cpu():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield
