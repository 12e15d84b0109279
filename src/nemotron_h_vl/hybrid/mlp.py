"""The feed-forward network of an MLP layer, and of each expert."""

from torch import Tensor, nn

from nemotron_h_vl.hf.modules import make_activation
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig


class MLP(nn.Module):
    def __init__(self, config: NemotronHConfig, width: int, inner_width: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(width, inner_width, bias=config.mlp_bias)
        self.activation = make_activation(config.mlp_hidden_act)
        self.down_proj = nn.Linear(inner_width, width, bias=config.mlp_bias)

    def forward(self, hidden: Tensor, *unused: object) -> Tensor:
        """As a layer's mixer it is given the span and the cache too, and needs neither."""
        output: Tensor = self.down_proj(self.activation(self.up_proj(hidden)))
        return output
