"""Where a tensor claims to be, and what the host has asked of the device."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

CPU = torch.device("cpu")
STREAMS_IN_POOL = 32


@dataclass
class Activity:
    launches: list[str] = field(default_factory=list)  # the replay of a graph is one
    waits: list[str] = field(default_factory=list)  # for all the work that has been queued


class Stream:
    """Work runs at once here, so only a stream's identity counts. torch hands them out in turn."""

    numbers = itertools.count()

    def __init__(self, device=None, number=None):
        self.device = full_name(device or "cuda")
        self.number = next(self.numbers) % STREAMS_IN_POOL if number is None else number

    def __eq__(self, other):
        return isinstance(other, Stream) and (self.device, self.number) == (other.device, other.number)

    def wait_stream(self, other):
        pass


class Event:
    """Waiting for one does not drain the queue, so it is not among the `waits`."""

    def __init__(self, device=None, blocking=False):
        pass

    def record(self):
        pass

    def synchronize(self):
        pass


def full_name(device):
    device = torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


DEFAULT_STREAM = Stream(number=-1)


class ThreadState(threading.local):
    activity = None
    capture = None  # the graph that is being recorded
    destination = None  # the device of the tensors that the running function makes
    stream = DEFAULT_STREAM


this_thread = ThreadState()


@contextmanager
def on_stream(stream):
    before = this_thread.stream
    this_thread.stream = stream
    try:
        yield
    finally:
        this_thread.stream = before


def device_of(tensor):
    """The mark is on the storage, so views share it."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretended_device", tensor.device)


def put_on(device, tensor):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().pretended_device = device
    return tensor


def wait(cause):
    if this_thread.capture is not None:
        raise RuntimeError(f"CUDA error: {cause} is not permitted while a stream is capturing")
    this_thread.activity.waits.append(cause)
