"""The mixture-of-experts layer: a router picks a few of many small MLPs for each token, beside one that all share."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from transformers import initialization as init

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.expert_matrices import find_obstacle_in_experts, matrices_of, table_of
from nemotron_h_vl.hybrid.mlp import MLP
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.ops.experts_cuda import kernels
from nemotron_h_vl.ops.experts_native import mix, route, suits_kernels
from nemotron_h_vl.ops.linear_cpu import fast_products


class Router(nn.Module):
    """Not an `nn.Linear`, so that quantisers and LoRA's "all-linear" leave it alone."""

    e_score_correction_bias: Tensor

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.n_routed_experts, dtype=torch.float32))

    def reset_parameters(self) -> None:
        init.normal_(self.weight, std=self.config.initializer_range)
        init.zeros_(self.e_score_correction_bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x (tokens, hidden size) -> each token's experts, and their weights in float32: both (tokens, chosen)."""
        config = self.config
        rule = (config.num_experts_per_tok, config.norm_topk_prob, config.routed_scaling_factor)
        return route(x, self.weight, self.e_score_correction_bias, *rule)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bias changes device, but not dtype. At values up to 42, bfloat16 would choose other experts."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self


class ExpertMixer(nn.Module):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__()
        self.config = config
        width = config.moe_latent_size or config.hidden_size
        self.gate = Router(config)
        self.experts = nn.ModuleList(
            MLP(config, width, config.moe_intermediate_size) for _ in range(config.n_routed_experts)
        )
        self.shared_experts = MLP(config, config.hidden_size, config.moe_shared_expert_intermediate_size)
        self.fc1_latent_proj: nn.Module = nn.Identity()
        self.fc2_latent_proj: nn.Module = nn.Identity()
        if config.moe_latent_size:
            self.fc1_latent_proj = nn.Linear(config.hidden_size, width, bias=config.mlp_bias)
            self.fc2_latent_proj = nn.Linear(width, config.hidden_size, bias=config.mlp_bias)

    def forward(self, hidden: Tensor, span: Span, cache: LayerCache | None) -> Tensor:
        x = hidden.flatten(0, 1)
        latent = self.fc1_latent_proj(x)
        routed = self._mix_on_device(x, latent, span) if span.is_captured else self._mix(latent, *self.gate(x))
        shared = self._mix_natively(x, [self.shared_experts], [1.0]) if suits_kernels(x) else None
        output: Tensor = self.fc2_latent_proj(routed) + (self.shared_experts(x) if shared is None else shared)
        return output.view_as(hidden)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sum the chosen experts' weighted results in float32. The host reads the choice, so this waits for a GPU."""
        # Each weight needs a gradient, if only of zeros, and sharded processes have to make the same calls.
        calls_all = self.training or is_distributed(self)
        if suits_kernels(x) and not calls_all:
            mixed = self._mix_natively(x, [self.experts[index] for index in chosen.tolist()[0]], weights.tolist()[0])
            if mixed is not None:
                return mixed

        total = torch.zeros_like(x, dtype=weights.dtype)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        tokens_by_expert = (order // chosen.shape[1]).split(counts)
        weights_by_expert = weights.flatten()[order, None].split(counts)
        for index, count in enumerate(counts):
            if count or calls_all:
                tokens = tokens_by_expert[index]
                inputs = x[tokens]
                with fast_products(inputs):  # an expert gets few of a prompt's tokens, which suit another product
                    outputs = self.experts[index](inputs)
                total.index_add_(0, tokens, outputs * weights_by_expert[index])
        return total.to(x.dtype)

    def _mix_natively(self, x: Tensor, experts: Iterable[nn.Module], weights: list[float]) -> Tensor | None:
        """For one token on a CPU. None where the experts have to be called as modules."""
        matrices = matrices_of(experts) if self.config.mlp_hidden_act == "relu2" else None
        return None if matrices is None else mix(x, matrices, weights)

    def _mix_on_device(self, x: Tensor, latent: Tensor, span: Span) -> Tensor:
        """For a CUDA graph, kernels stand in for the router and the experts."""
        config = self.config
        up = span.constants((id(self), "up"), partial(table_of, self.experts, "up_proj"))
        down = span.constants((id(self), "down"), partial(table_of, self.experts, "down_proj"))
        chosen, weights = kernels.route(
            x,
            self.gate.weight,
            self.gate.e_score_correction_bias,
            config.num_experts_per_tok,
            config.norm_topk_prob,
            config.routed_scaling_factor,
        )
        routed: Tensor = kernels.mix(latent.to(x.dtype), chosen, weights, up, down)
        return routed

    def find_kernel_obstacle(self, dtype: torch.dtype) -> str | None:
        """Why `_mix_on_device` cannot take an input of this dtype, as the start of a sentence."""
        if self.config.mlp_hidden_act != "relu2" or self.config.mlp_bias:
            return "The experts have a bias or an activation that their kernels lack"
        if type(self.gate) is not Router:
            return "A router has an adapter"
        return find_obstacle_in_experts(self.experts, dtype)
