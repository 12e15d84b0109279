"""The products of `packed_torch` on a GPU: our Triton kernels and cuBLAS, or with a warning the torch form.

The kernels are imported on first use, and are tried on a small matrix before a model depends on them.
"""

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from nemotron_h_vl.ops.packed_torch import GROUP
from nemotron_h_vl.ops.packed_torch import input_gradient as input_gradient_in_torch
from nemotron_h_vl.ops.packed_torch import product as product_in_torch

KERNEL_DTYPES = (torch.bfloat16, torch.float16)
LEAST_CAPABILITY = (8, 0)
# As aligned as a model's matrices are, so that the trial runs the very binaries that the model will.
TRIAL_ROWS = 128
TRIAL_COLUMNS = 2048
TRIAL_PROGRAMS = 4  # so few that each takes several steps
TRIAL_TOLERANCE = 0.01  # of the error's norm over the result's; rounding to bfloat16 gives 0.003

# Filled by `_load_kernels`. Plain attributes, because torch.compile cannot follow an import.
_kernels = SimpleNamespace()


def product(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    flat = _as_operand(x)
    if not _has_kernels(x.device, flat.dtype, scale_2 is not None):
        return product_in_torch(x, weight, scale, scale_2)
    output: Tensor
    if 0 < len(flat) <= _kernels.most_tokens:
        output = _kernels.multiply(flat, weight, scale, scale_2)
    else:
        output = F.linear(flat, _kernels.decode(weight, scale, scale_2, flat.dtype))
    # Detached, because autograd forbids changing a view in place that a custom function has returned.
    return _shaped_like(x, output).detach()


def input_gradient(gradient: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    flat = _as_operand(gradient)
    if not _has_kernels(gradient.device, flat.dtype, scale_2 is not None):
        return input_gradient_in_torch(gradient, weight, scale, scale_2)
    return _shaped_like(gradient, flat @ _kernels.decode(weight, scale, scale_2, flat.dtype))


def _as_operand(x: Tensor) -> Tensor:
    """(..., width) -> (tokens, width), in the dtype that autocast would multiply in."""
    flat = x.reshape(-1, x.shape[-1])
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        return flat.to(torch.get_autocast_dtype("cuda"))
    return flat


def _shaped_like(x: Tensor, output: Tensor) -> Tensor:
    return output.view(*x.shape[:-1], output.shape[1]).to(x.dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernels(device: torch.device, dtype: torch.dtype, is_nvfp4: bool) -> bool:
    """torch.compile would trace through the cache of `_decide`, and into the trial."""
    return _decide(device, dtype, is_nvfp4)


@functools.cache
def _decide(device: torch.device, dtype: torch.dtype, is_nvfp4: bool) -> bool:
    """Cached, so the trial and the warning come once."""
    obstacle = find_obstacle(device, dtype, is_nvfp4)
    if obstacle is not None:
        warnings.warn(f"FP8 and NVFP4 weights fall back on far slower torch code: {obstacle}", stacklevel=1)
    return obstacle is None


def find_obstacle(device: torch.device, dtype: torch.dtype, is_nvfp4: bool) -> str | None:
    """Why the kernels cannot be used, with the way out, or None if they can."""
    return find_kernel_obstacle(device, dtype, _load_kernels, lambda: _try_kernels(device, dtype, is_nvfp4))


def find_kernel_obstacle(
    device: torch.device, dtype: torch.dtype, load: Callable[[], None], trial: Callable[[], float]
) -> str | None:
    """For any Triton kernels that use the tensor cores. `trial` runs them, and gives their relative error."""
    if dtype not in KERNEL_DTYPES:
        return f"their kernels do not take {dtype}. Load the model with dtype=torch.bfloat16."
    capability = torch.cuda.get_device_capability(device)
    if capability < LEAST_CAPABILITY:
        return f"their kernels need a GPU of compute capability {LEAST_CAPABILITY} or more, not {capability}."
    try:
        load()
    except ImportError as error:
        return f"{error}. Install it with: pip install triton"
    try:
        error_size = trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, its launcher and the driver each fail in their own way
        return f"their kernels cannot run ({type(error).__name__}: {error}). Triton needs a C compiler and Python.h."
    if not error_size <= TRIAL_TOLERANCE:
        return f"their kernels gave a relative error of {error_size:.2g} on this GPU. Please report this."
    return None


def _load_kernels() -> None:
    from nemotron_h_vl.ops.packed_triton import MOST_TOKENS, Tiling, decode, multiply

    _kernels.most_tokens = MOST_TOKENS
    _kernels.multiply = multiply
    _kernels.decode = decode
    _kernels.trial_tiling = Tiling(programs=TRIAL_PROGRAMS)


def _try_kernels(device: torch.device, dtype: torch.dtype, is_nvfp4: bool) -> float:
    """Their worst relative error beside the torch form on the CPU. The caller's random numbers are left alone."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        weight, scale, scale_2 = draw_matrix(is_nvfp4, TRIAL_ROWS, TRIAL_COLUMNS, generator)
        x = torch.randn(_kernels.most_tokens, TRIAL_COLUMNS, generator=generator).to(dtype)
        want = product_in_torch(x.float(), weight, scale, scale_2)

    x = x.to(device)
    matrix = (weight.to(device), scale.to(device), None if scale_2 is None else scale_2.to(device))
    results = [
        _kernels.multiply(x[:1], *matrix, _kernels.trial_tiling),
        _kernels.multiply(x, *matrix, _kernels.trial_tiling),
        F.linear(x, _kernels.decode(*matrix, dtype)),
    ]
    errors = []
    for got in results:
        rows = want[: len(got)]
        errors.append((got.cpu().float() - rows).norm() / rows.norm())
    return torch.stack(errors).max().item()


def draw_matrix(
    is_nvfp4: bool, rows: int, columns: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor | None]:
    def draw_e4m3(width: int) -> Tensor:
        return torch.randn(rows, width, generator=generator).to(torch.float8_e4m3fn)

    scalar = torch.tensor(0.03, dtype=torch.float32)
    if not is_nvfp4:
        return draw_e4m3(columns), scalar, None
    pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, generator=generator)
    return pairs, draw_e4m3(columns // GROUP), scalar
