"""Find the build of `native/kernels.cpp` that suits this CPU, and call it.

Only the installed package has one. The flat copy of this module that is saved with a checkpoint finds none.
"""

import ctypes
import enum
import errno
import functools
import os
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FOLDER = Path(__file__).parent / "native"
INTERFACE_VERSION = 1


class Type(enum.IntEnum):
    """As in native/numbers.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FP8 = 3
    NVFP4 = 4
    NVFP4_BY_INT8 = 5
    FP8_ON_AMD = 6


PLAIN_TYPES = {torch.float32: Type.FLOAT32, torch.bfloat16: Type.BFLOAT16, torch.float16: Type.FLOAT16}
Argument = Tensor | int | float | None
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Library:
    name: str
    functions: ctypes.CDLL

    def has(self, function: str) -> bool:
        return hasattr(self.functions, function)

    def call(self, function: str, *arguments: Argument) -> None:
        """Tensors must be contiguous and on the CPU, with the dtypes and shapes that the function expects."""
        error = getattr(self.functions, function)(_torch_threads(), *_as_c_values(arguments))
        if error:
            kind = MemoryError if error == errno.ENOMEM else ValueError
            raise kind(f"The CPU kernel {function} failed: {os.strerror(error)}.")


def _as_c_values(arguments: Iterable[Argument]) -> Iterator[ctypes.c_void_p | ctypes.c_double]:
    for argument in arguments:
        if argument is None or isinstance(argument, int):
            yield ctypes.c_void_p(argument)
        elif isinstance(argument, float):
            yield ctypes.c_double(argument)
        else:
            yield ctypes.c_void_p(argument.data_ptr())


def suitable_builds() -> list[str]:
    """The best first. torch knows what the CPU and the system support, and heeds ATEN_CPU_CAPABILITY."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon_dot", "neon"]
    by_capability = {"AVX512": ["avx512_vnni", "avx512", "avx2"], "AVX2": ["avx2"]}
    return by_capability.get(torch.backends.cpu.get_cpu_capability(), [])


def open_library(folder: Path, name: str) -> Library | None:
    """None if it is missing, was built from other sources, or needs an extension that this CPU lacks."""
    try:
        functions = ctypes.CDLL(str(folder / f"{name}.abi3.so"))
    except OSError:
        return None
    is_usable = functions.interface_version() == INTERFACE_VERSION and functions.check_cpu() == 0
    return Library(name, functions) if is_usable else None


def find_library(folder: Path) -> Library | None:
    for name in suitable_builds():
        library = open_library(folder, name)
        if library is not None:
            return library
    return None


LIBRARY = find_library(FOLDER)
AMX_LIBRARY = open_library(FOLDER, "amx") if "avx512" in suitable_builds() else None  # of `native/amx.cpp`


def has_kernels() -> bool:
    return LIBRARY is not None


def has_amx_kernel() -> bool:
    return AMX_LIBRARY is not None


def call_amx_kernel(function: str, *arguments: Argument) -> None:
    assert AMX_LIBRARY is not None
    AMX_LIBRARY.call(function, *arguments)


def has_kernel(function: str) -> bool:
    return LIBRARY is not None and LIBRARY.has(function)


def call_kernel(function: str, *arguments: Argument) -> None:
    if LIBRARY is None:
        raise RuntimeError(f"There are no CPU kernels. {why_missing()}")
    LIBRARY.call(function, *arguments)


def instead_of(
    plain: Callable[Arguments, Result],
) -> Callable[[Callable[Arguments, Result | None]], Callable[Arguments, Result]]:
    """Decorates a function that calls a kernel, or returns None if its arguments suit none. Then `plain` runs.

    It also runs wherever something follows torch's operations, and would miss a kernel: autograd, a compiler or a mode.
    """

    def decorate(native: Callable[Arguments, Result | None]) -> Callable[Arguments, Result]:
        @functools.wraps(native)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            result = None
            if LIBRARY is not None and not _is_followed():
                with torch._C.DisableTorchFunction():  # or `fast_products` would be asked about every shape
                    if _are_in_memory(*args, *kwargs.values()):
                        result = native(*args, **kwargs)
            return plain(*args, **kwargs) if result is None else result

        return run

    return decorate


def _is_followed() -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active()


def _are_in_memory(*arguments: object) -> bool:
    """Whether the tensors among them are ordinary ones on the CPU."""
    for each in arguments:
        if isinstance(each, Tensor) and not (type(each) in (Tensor, nn.Parameter) and each.is_cpu):
            return False
    return True


@functools.cache
def _torch_threads() -> ctypes.c_void_p:
    """The address of torch's own parallel loop."""
    # OpenMP's threads do not survive a fork. A child that asked for them would wait for ever, here and in torch.
    os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
    # A symbol is looked for in a library's dependencies too.
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


def describe_kernels() -> str:
    """The names of the libraries in use."""
    return " and ".join(library.name for library in (LIBRARY, AMX_LIBRARY) if library is not None)


def why_missing() -> str:
    if platform.system() == "Windows" or not suitable_builds():
        return "They need Linux or macOS, and a CPU with AVX2 or NEON."
    if __package__ != "nemotron_h_vl.ops":
        return (
            "This model runs the code that was saved with it, which has none. Install the package nemotron-h-vl, "
            "call nemotron_h_vl.register(), and load the model without trust_remote_code."
        )
    return (
        "They were not built when this version of the package was installed, as happens without a C++ compiler. "
        "Install g++ or clang++, and then the package again with `pip install --force-reinstall --no-deps "
        "--no-cache-dir`; `-v` shows the compiler's messages."
    )


@functools.cache
def warn_of_missing_kernels() -> None:
    warnings.warn(
        "Without the CPU kernels, decoding is up to 3 times slower with 16-bit weights, and over 10 times slower with "
        f"FP8 or NVFP4. {why_missing()}",
        stacklevel=1,
    )
