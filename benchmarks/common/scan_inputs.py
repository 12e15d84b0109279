"""Random inputs for one Mamba layer's scan."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig


class ScanInputs(NamedTuple):
    """The arguments of `mamba_torch.scan`, in its order."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    state: Tensor
    chunk_size: int


def scan_inputs(config: NemotronHConfig, tokens: int, dtype: torch.dtype, device: torch.device) -> ScanInputs:
    """Time steps and decay rates are in the ranges that training starts from."""
    torch.manual_seed(0)
    heads = config.mamba_num_heads
    with device:
        return ScanInputs(
            x=torch.randn(1, tokens, heads, config.mamba_head_dim, dtype=dtype),
            dt=torch.empty(1, tokens, heads).uniform_(0.001, 0.1),
            A=-torch.empty(heads).uniform_(1, 16),
            B=torch.randn(1, tokens, config.n_groups, config.ssm_state_size, dtype=dtype),
            C=torch.randn(1, tokens, config.n_groups, config.ssm_state_size, dtype=dtype),
            D=torch.randn(heads),
            state=torch.randn(1, heads, config.mamba_head_dim, config.ssm_state_size),
            chunk_size=config.chunk_size,
        )
