"""Let mamba-ssm's Triton kernels run, or compile, without a GPU. Both modes patch Triton, so each needs a process."""

import contextlib
import math
import os
import sys
from types import SimpleNamespace

import numpy as np
import torch


def _pretend_there_is_a_device(multiprocessors):
    class Device(contextlib.nullcontext):
        pass

    torch.cuda.device = Device
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=multiprocessors)


def keep_one_config(choose):
    """An autotuner with one configuration never benchmarks, which would need a driver."""
    from triton.runtime.autotuner import Autotuner

    for name, module in list(sys.modules.items()):
        for tuner in vars(module).values() if name.startswith("mamba_ssm.") else ():
            if isinstance(tuner, Autotuner):
                tuner.configs = [choose(tuner.configs, key=lambda config: math.prod(config.kwargs.values()))]


def interpret():
    """Kernels execute on CPU tensors."""
    assert os.environ.get("TRITON_INTERPRET") == "1", "Triton reads this variable when it is imported"
    _pretend_there_is_a_device(multiprocessors=2)  # the grids of the backward pass grow with it
    import triton.language as tl
    from triton.runtime import interpreter

    # Triton 3.6 makes a loop bound with int(one-element array), which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_with_index

    # The interpreter keeps bfloat16 as raw uint16, and would do arithmetic on those bits.
    builder, handle_type = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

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

    builder.cast_impl, builder.binary_op = cast_widened, binary_widened
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)


def compile_for_sm_90():
    """Each launch compiles and is then skipped. Returns a list that gains (name, compiled kernel) at each."""
    _pretend_there_is_a_device(multiprocessors=132)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver, jit

    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
        )
    )
    launches, run = [], jit.JITFunction.run

    def compile_instead(self, *args, grid, warmup, **kwargs):
        launches.append((self.__name__, run(self, *args, grid=grid, warmup=True, **kwargs)))

    jit.JITFunction.run = compile_instead
    return launches
