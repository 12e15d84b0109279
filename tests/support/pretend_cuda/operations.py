"""torch's operations, each of which would be a kernel: check their devices, and note launches and waits."""

import torch
from support.pretend_cuda.device import CPU, device_of, put_on, this_thread, wait
from support.pretend_cuda.flash import flash_attention
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value, or a shape that depends on values.
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        options = kwargs or {}
        inputs = tensors_in((args, options))
        devices = [device_of(tensor) for tensor in inputs]
        gpus = [device for device in [this_thread.destination, *devices] if device and device.type == "cuda"]
        if not gpus:
            return operation(*args, **options)
        _check(operation, args, options, inputs)

        graph = this_thread.capture
        if graph is not None:
            graph.save_what_is_overwritten(operation, args, options)
        output = run(operation, args, options)
        given = {tensor.untyped_storage() for tensor in inputs}
        made = [tensor for tensor in tensors_in(output) if tensor.untyped_storage() not in given]
        for tensor in made:
            put_on(this_thread.destination or gpus[0], tensor)

        is_kernel = (made or operation._schema.is_mutable) and torch.Tag.inplace_view not in operation.tags
        if is_kernel and graph is not None:
            graph.record(operation, args, options, output, made)
        elif is_kernel and "empty" not in operation.name():
            this_thread.activity.launches.append(operation.name())
        return output


def run(operation, args, options):
    if operation.overloadpacket is aten._flash_attention_forward:
        return flash_attention(*args, **options)
    return operation(*args, **options)


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _check(operation, args, options, inputs):
    kind = operation.overloadpacket
    if kind is aten.copy_:
        non_blocking = options.get("non_blocking", any(args[2:]))
        if CPU in map(device_of, inputs) and args[1].ndim and not non_blocking:
            wait("a copy to or from the host")
    elif kind in INDEXING:
        indices = tensors_in(args[1])
        _check_one_device(operation, [args[0], *tensors_in(args[2:]), *(x for x in indices if device_of(x) != CPU)])
        if any(index.dtype == torch.bool or device_of(index) == CPU for index in indices):
            wait("indexing by a mask or from the host")
    elif kind is not aten._has_compatible_shallow_copy_type:
        _check_one_device(operation, inputs)
        if WAITING_TAGS.intersection(operation.tags):
            wait(operation.name())


def _check_one_device(operation, tensors):
    """A scalar on the host may go with any device."""
    devices = {device_of(tensor) for tensor in tensors if tensor.ndim or device_of(tensor) != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}")
