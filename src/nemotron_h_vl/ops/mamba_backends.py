"""Choose the operations of a Mamba-2 layer: kernels where they can run, and plain torch elsewhere."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from nemotron_h_vl.ops.mamba_cuda import convolve as convolve_on_cuda
from nemotron_h_vl.ops.mamba_cuda import convolve_step as convolve_step_on_cuda
from nemotron_h_vl.ops.mamba_cuda import describe_missing, missing_packages, triton_convolve, triton_convolve_step
from nemotron_h_vl.ops.mamba_cuda import gated_norm as gated_norm_on_cuda
from nemotron_h_vl.ops.mamba_cuda import scan as scan_on_cuda
from nemotron_h_vl.ops.mamba_cuda import step as step_on_cuda
from nemotron_h_vl.ops.mamba_native import convolve as convolve_on_cpu
from nemotron_h_vl.ops.mamba_native import convolve_step as convolve_step_on_cpu
from nemotron_h_vl.ops.mamba_native import gated_norm as gated_norm_on_cpu
from nemotron_h_vl.ops.mamba_native import scan as scan_on_cpu
from nemotron_h_vl.ops.mamba_native import step as step_on_cpu
from nemotron_h_vl.ops.mamba_torch import convolve, convolve_step, gated_norm, scan, step
from nemotron_h_vl.ops.native_library import has_kernels


# `mamba_torch` defines each operation, and gives the shapes.
class Convolve(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None
    ) -> Tensor: ...


class Scan(Protocol):
    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        state: Tensor,
        chunk_size: int,
        samples: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...


ConvolveStep = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
Step = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[float]], Tensor]
GatedNorm = Callable[[Tensor, Tensor, Tensor, int, float], Tensor]


@dataclass(frozen=True)
class MambaOps:
    """A back end. Whatever it does not replace runs in plain torch."""

    convolve: Convolve = convolve
    convolve_step: ConvolveStep = convolve_step
    scan: Scan = scan
    step: Step = step
    gated_norm: GatedNorm = gated_norm


@functools.cache
def select_ops(backend: str, device_type: str) -> MambaOps:
    """The operations for a value of `mamba_backend`. Cached, so the warning comes once."""
    if backend == "torch":
        return MambaOps()
    if backend == "cuda":
        _require_kernels(device_type)
        return _installed_kernels()
    if device_type == "cpu" and has_kernels():
        return MambaOps(convolve_on_cpu, convolve_step_on_cpu, scan_on_cpu, step_on_cpu, gated_norm_on_cpu)
    if device_type != "cuda":
        return MambaOps()
    if "mamba-ssm" in missing_packages():
        warnings.warn(f"The Mamba layers fall back on slower torch code: {describe_missing()}", stacklevel=1)
    return _installed_kernels()


def _require_kernels(device_type: str) -> None:
    if "mamba-ssm" in missing_packages():
        raise ImportError(f"mamba_backend='cuda' needs mamba-ssm: {describe_missing()}")
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device_type not in ("cuda", "meta") and not is_interpreted:
        raise ValueError(
            f"mamba_backend='cuda' cannot run a layer that is on {device_type!r}. Move the model to a GPU, or use "
            "mamba_backend='auto'."
        )


def _installed_kernels() -> MambaOps:
    """The convolution is causal-conv1d's where that is installed, and otherwise ours, beside mamba-ssm."""
    ops = MambaOps()
    if "mamba-ssm" not in missing_packages():
        ops = MambaOps(triton_convolve, triton_convolve_step, scan_on_cuda, step_on_cuda, gated_norm_on_cuda)
    if "causal-conv1d" not in missing_packages():
        ops = replace(ops, convolve=convolve_on_cuda, convolve_step=convolve_step_on_cuda)
    return ops
