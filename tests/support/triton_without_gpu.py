"""Let Triton kernels run, or compile, without a GPU. Both modes patch Triton, so each needs a process."""

import dataclasses
import functools
import importlib.util
import inspect
import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import run_python

# `make test` puts mamba-ssm here, out of the way of transformers, whose own NemotronH is an oracle in other tests.
KERNEL_SOURCES = Path(sys.prefix) / "kernel-sources"
# The most that one block can have, by compute capability.
SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 120: 101376}


def run_checks(module, mode, folder):
    """Run a script of this package, to "interpret" or to "compile", and return what it found."""
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    search_path = filter(None, [str(KERNEL_SOURCES), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(search_path),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_CACHE_DIR": str(folder),
        "TRITON_INTERPRET": "1" if mode == "interpret" else "0",
        "MAMBA_DETERMINISTIC": "0",  # it would leave no configurations to pin
        "NEMOTRON_H_VL_AUTOTUNE": "0",
    }
    done = run_python("-m", f"support.{module}", mode, cwd=folder, **environment)
    return json.loads(done.stdout.splitlines()[-1])


def _pretend_there_is_a_device(multiprocessors, capability):
    properties = SimpleNamespace(
        multi_processor_count=multiprocessors, shared_memory_per_block_optin=SHARED_BYTES[capability]
    )
    torch.cuda.device.__init__ = lambda self, device: None
    torch.cuda.device.__enter__ = lambda self: None
    torch.cuda.device.__exit__ = lambda self, *error: False
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_capability = lambda device=None: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda *_: properties


def mamba_tuners():
    """By the name of the kernel."""
    from triton.runtime.autotuner import Autotuner

    tuners = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("mamba_ssm."):
            tuners |= {name: value for name, value in vars(module).items() if isinstance(value, Autotuner)}
    return tuners


def keep_one_backward_config(choose):
    """A tuner with one configuration never benchmarks, which would need a driver. We pin the forward ones anyway."""
    for name, tuner in mamba_tuners().items():
        if "bwd" in name:
            tuner.configs = [choose(tuner.configs, key=lambda config: math.prod(config.kwargs.values()))]


def skip_benchmarks():
    """Returns a list that gains the kernel's name for each configuration that a tuner would have timed."""
    from triton.runtime.autotuner import Autotuner

    benchmarked = []

    def note(self, *args, **kwargs):
        benchmarked.append(self.base_fn.__name__)
        return [0.0, 0.0, 0.0]

    Autotuner._bench = note
    return benchmarked


def interpret():
    """Kernels execute on CPU tensors."""
    assert os.environ.get("TRITON_INTERPRET") == "1", "Triton reads this variable when it is imported"
    _pretend_there_is_a_device(multiprocessors=2, capability=90)  # the backward pass's grids grow with the first
    import triton.language as tl
    from triton.runtime import interpreter

    # For speed. It works out whether each integer operation overflows, and outside debug mode drops the answer.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)

    # Triton 3.6 makes a loop bound with int(one-element array), which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_with_index

    # The interpreter keeps bfloat16 as raw uint16, and would do arithmetic on those bits.
    builder = interpreter.InterpreterBuilder
    handle_type = interpreter.TensorHandle
    cast = builder.cast_impl
    dot = builder.create_dot
    binary = builder.binary_op

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return handle_type((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(handle):
        rounded = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
        return handle_type(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def cast_widened(self, source, target):
        return narrow(widen(source)) if target.scalar == tl.bfloat16 else cast(self, widen(source), target)

    def binary_widened(self, left, right, operation):
        result = binary(self, widen(left), widen(right), operation)
        return narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    builder.get_bf16 = lambda self, value: narrow(self.get_fp32(value))
    builder.cast_impl = cast_widened
    builder.binary_op = binary_widened
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)


def compile_for(capability):
    """Each launch compiles and is then skipped. Returns a list that gains (name, compiled kernel) at each."""
    _pretend_there_is_a_device(multiprocessors=132, capability=capability)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver, jit

    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # a kernel keeps its target and its binaries by device
            get_current_stream=lambda device=None: 0,
        )
    )
    launches = []
    run = inspect.unwrap(jit.JITFunction.run)

    @functools.wraps(run)
    def compile_instead(self, *args, grid, warmup, **kwargs):
        launches.append((self.__name__, run(self, *args, grid=grid, warmup=True, **kwargs)))

    jit.JITFunction.run = compile_instead
    return launches


def let_torch_compile_trace():
    """After `compile_for`. torch.compile recognises Triton kernels only where it finds a GPU."""
    from torch._dynamo.variables import ctx_manager
    from torch.utils import _triton

    _triton.has_triton = lambda: True
    device_switch = ctx_manager.CUDADeviceVariable
    device_switch._get_device_index_fn = staticmethod(lambda device, optional: -1)  # which torch leaves alone
