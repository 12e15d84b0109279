"""torch's Python functions: those that name a device, report one, or move data to the host."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from support.pretend_cuda.device import CPU, device_of, full_name, put_on, this_thread, wait
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FROM_HOST = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        if function in REPLACEMENTS:
            return REPLACEMENTS[function](*args, **options)
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return _to(*args, **options)
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **options)

        options.pop("pin_memory", None)
        destination = _destination(args, options)
        if destination is None or destination.type == "meta":
            return function(*args, **options)
        if "device" in options:
            options["device"] = CPU
        with _making_tensors_on(destination):
            result = function(*args, **options)
        if function in FROM_HOST and destination != CPU:
            wait("a copy from the host")
        if function in FROM_HOST or function is Tensor.__deepcopy__:  # these fill their result without an operation
            put_on(destination, result)
        return result


def _destination(args, options):
    if options.get("device") is not None:
        return full_name(options["device"])
    devices = [device_of(value) for value in tree_leaves((args, options)) if isinstance(value, Tensor)]
    return next((device for device in devices if device.type == "cuda"), None)


@contextmanager
def _making_tensors_on(device):
    this_thread.destination = device
    try:
        yield
    finally:
        this_thread.destination = None


def _to(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
    source = device_of(tensor)
    destination = source if device is None else full_name(device)
    if destination.type == "meta":
        return tensor.to(destination, dtype)
    moves = destination != source
    if moves and CPU in (source, destination) and not non_blocking:
        wait("a copy to or from the host")
    with _making_tensors_on(destination):
        return tensor.to(dtype or tensor.dtype, copy=copy or moves)


def _to_list(tensor):
    return _to(tensor, CPU).tolist()


def _to_numpy(tensor, force=False):
    if device_of(tensor) != CPU and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _to(tensor, CPU).numpy(force=force)


def _attention(query, key, value, attn_mask=None, *args, **options):
    with _making_tensors_on(device_of(query)):
        if isinstance(attn_mask, CausalBias):
            queries = attn_mask.seq_len_q
            keys = attn_mask.seq_len_kv
            attn_mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)


REPLACEMENTS = {
    Tensor.device.__get__: device_of,
    Tensor.is_cpu.__get__: lambda tensor: device_of(tensor) == CPU,
    Tensor.is_cuda.__get__: lambda tensor: device_of(tensor).type == "cuda",
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, CPU),
    Tensor.cuda: lambda tensor, device=None: _to(tensor, device or "cuda"),
    Tensor.tolist: _to_list,
    Tensor.numpy: _to_numpy,
    F.scaled_dot_product_attention: _attention,
}
