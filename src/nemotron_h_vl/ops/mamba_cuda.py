"""The operations of `mamba_torch` on a GPU: mamba-ssm, and causal-conv1d or our Triton convolution.

The kernels are imported on first use.
"""

import functools
import importlib
import importlib.util
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from nemotron_h_vl.ops.mamba_torch import convolve as convolve_in_torch
from nemotron_h_vl.ops.mamba_torch import time_steps
from nemotron_h_vl.ops.scan_configs import configure_scan

# Neither package installs with a plain `pip install`: both import torch while building, and mamba-ssm would compile
# and pull in a great deal that Mamba-2, which is written in Triton, does not need.
INSTALL_COMMANDS = {
    "mamba-ssm": "MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE pip install --no-deps --no-build-isolation "
    "'mamba-ssm>=2.3.2'",
    "causal-conv1d": "pip install --no-deps --no-build-isolation 'causal-conv1d>=1.7'",
}
BUILD_TOOLS_COMMAND = "pip install -U setuptools wheel ninja"


# Filled by `missing_packages`. Plain attributes, because torch.compile cannot follow an import.
_kernels = SimpleNamespace()


def _load_mamba_ssm() -> None:
    try:
        importlib.import_module("mamba_ssm")
    except ImportError:
        # Its __init__ imports the compiled Mamba-1 extension. Register the package without running that file.
        spec = importlib.util.find_spec("mamba_ssm")
        if spec is None:
            raise
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    _kernels.scan = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    _kernels.step = importlib.import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update
    _kernels.norm = importlib.import_module("mamba_ssm.ops.triton.layernorm_gated").rmsnorm_fn
    _load_triton_convolution()


def _load_triton_convolution() -> None:
    """Only beside mamba-ssm. Triton alone comes with torch, even where it lacks the C compiler that it needs."""
    from nemotron_h_vl.ops.convolution_triton import convolve, convolve_step

    _kernels.triton_convolve = convolve
    _kernels.triton_convolve_step = convolve_step


def _load_causal_conv1d() -> None:
    package = importlib.import_module("causal_conv1d")
    _kernels.convolve = package.causal_conv1d_fn
    _kernels.convolve_step = package.causal_conv1d_update


@functools.cache
def missing_packages() -> dict[str, str]:
    """Import the kernels. Returns the packages that cannot be imported, each with the reason."""
    missing = {}
    # In this order, because mamba-ssm looks for causal-conv1d when it is imported.
    loaders = {"causal-conv1d": _load_causal_conv1d, "mamba-ssm": _load_mamba_ssm}
    for package, load in loaders.items():
        try:
            load()
        except Exception as error:  # an extension built for another torch fails in many ways
            missing[package] = f"{type(error).__name__}: {error}"
    return missing


def describe_missing() -> str:
    """What is missing, why, and the commands that install it."""
    missing = missing_packages()
    sentences = [f"{package} cannot be imported ({reason})." for package, reason in missing.items()]
    if "causal-conv1d" in missing:
        sentences.append("Inference does not need causal-conv1d, which may take long to build.")
    commands = [BUILD_TOOLS_COMMAND]
    commands += [command for package, command in INSTALL_COMMANDS.items() if package in missing]
    return "\n  ".join([f"{' '.join(sentences)} Install with:", *commands])


def _check_offsets(x: Tensor) -> None:
    """The kernels compute offsets in 32 bits; past that they crash or return plausible wrong numbers."""
    tokens = x.shape[0] * x.shape[1]
    limit = 2**31 // x.stride(1)
    if tokens > limit:
        raise ValueError(
            f"The Mamba kernels take at most {limit} tokens (batch x length) in one call, not {tokens}. Use a smaller "
            "batch, or run under torch.no_grad(), where long inputs are cut into slices."
        )


def _is_aligned(x: Tensor) -> bool:
    """Whether causal-conv1d's kernel for channel-last input can read x (b, l, c)."""
    sizes = (x.shape[2], x.stride(0), x.stride(1), x.storage_offset())
    return all(size % 8 == 0 for size in sizes)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None) -> Tensor:
    _check_offsets(x)
    kernel: Callable[..., Tensor] = functools.partial(_kernels.convolve, weight=weight, bias=bias, activation="silu")
    if _is_aligned(x):
        if samples is None:
            return kernel(x.mT, initial_states=history.mT).mT
        return kernel(x.mT, seq_idx=samples).mT

    # Only the kernel for channel-first input takes any width, and it has no argument for history or samples.
    if samples is not None:
        return convolve_in_torch(x, weight, bias, history, samples)
    channel_first = torch.cat([history, x], dim=1).mT.contiguous()
    y = kernel(channel_first)[..., history.shape[1] :]
    return y.mT.contiguous()


def convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    y: Tensor = _kernels.convolve_step(x, history.mT, weight, bias, activation="silu")
    return y


def triton_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None
) -> Tensor:
    """Stands in for causal-conv1d. Our kernel has no backward pass, so gradients take the torch form."""
    has_trainable_input = any(tensor is not None and tensor.requires_grad for tensor in (x, weight, bias, history))
    if torch.is_grad_enabled() and has_trainable_input:
        if not torch.compiler.is_compiling():
            _warn_of_slow_gradients()
        return convolve_in_torch(x, weight, bias, history, samples)
    y: Tensor = _kernels.triton_convolve(x, weight, bias, history, samples)
    return y


@functools.cache
def _warn_of_slow_gradients() -> None:
    warnings.warn(
        "With gradients (outside torch.no_grad()), the Mamba convolution falls back on slower torch code: "
        f"{describe_missing()}",
        stacklevel=1,
    )


def triton_convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    y: Tensor = _kernels.triton_convolve_step(x, weight, bias, history)
    return y


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    state: Tensor,
    chunk_size: int,
    samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check_offsets(x)
    if not torch.compiler.is_compiling():
        configure_scan()
    # The chunk size changes only rounding, and the kernels need a power of two that suits their matrix products.
    next_power_of_two = 1 << (chunk_size - 1).bit_length()
    chunk_size = max(16, next_power_of_two)
    start = {"initial_states": state} if samples is None else {"seq_idx": samples}
    y, state = _kernels.scan(x, dt, A, B, C, chunk_size, D=D, **start, return_final_states=True)
    return y, state


def step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    state: Tensor,
    bias: Tensor,
    limit: Sequence[float],
) -> Tensor:
    # The kernel can add the bias and apply softplus, but not a limit. It cannot do without a bias.
    unlimited = limit[0] <= 0 and limit[1] == math.inf
    if not unlimited:
        dt = time_steps(dt, bias, limit)
        bias = torch.zeros_like(bias)
    # Zero strides select its fast path for one value per head.
    dt = dt[..., None].expand_as(x)
    A = A[:, None, None].expand(state.shape[1:])
    D = D[:, None].expand(x.shape[1:])
    bias = bias[:, None].expand(x.shape[1:])
    y: Tensor = _kernels.step(state, x, dt, A, B, C, D=D, dt_bias=bias, dt_softplus=unlimited)
    return y


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group_size: int, eps: float) -> Tensor:
    _check_offsets(gate)
    y: Tensor = _kernels.norm(x, weight, None, z=gate, eps=eps, group_size=group_size, norm_before_gate=False)
    return y
