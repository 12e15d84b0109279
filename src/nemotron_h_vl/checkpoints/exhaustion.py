"""Recognise that memory has run out, however a library says so. Nothing here imports torch, which may be the cause."""

import errno

# In torch's RuntimeErrors: from its allocators for GPUs and for the CPU, from cuBLAS, and from mapping a file.
SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "cannot allocate memory")


class NotEnoughMemoryError(MemoryError):
    """Says what did not fit, and what to do. Python's own `MemoryError` has no message."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return any(sign in str(error).lower() for sign in SIGNS)
    return isinstance(error, MemoryError)
