"""Sizes of the NemotronH language model."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from nemotron_h_vl.hf.configs import check_fixed, check_multiple

MAMBA_BACKENDS = ("auto", "cuda", "torch")
# Options of the published configuration class that have one supported value.
FIXED_OPTIONS = {"mamba_hidden_act": "silu", "sliding_window": None, "tie_word_embeddings": False}


class NemotronHConfig(PreTrainedConfig):
    """A stack of Mamba-2 (`M`), attention (`*`) and MLP (`-`) layers. The defaults are the 12B model's."""

    model_type = "nemotron_h"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012  # Trainer adds a list to it

    vocab_size: int = 132096
    hidden_size: int = 5120
    hybrid_override_pattern: str = "M-M-M-M*-" * 6 + "M-M-M-M-"
    num_hidden_layers: int | None = None
    max_position_embeddings: int = 131072
    layer_norm_epsilon: float = 1e-5
    residual_in_fp32: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 12
    pad_token_id: int | None = 0

    intermediate_size: int = 20480
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False

    num_attention_heads: int = 40
    num_key_value_heads: int = 8
    head_dim: int = 128
    attention_bias: bool = False
    attention_dropout: float = 0.0
    sliding_window: int | None = None

    mamba_num_heads: int = 128
    mamba_head_dim: int = 80
    n_groups: int = 8
    ssm_state_size: int = 128
    conv_kernel: int = 4
    chunk_size: int = 128
    mamba_hidden_act: str = "silu"
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: Sequence[float] = (0.0, math.inf)
    mamba_backend: str = "auto"

    # For initialisation only.
    initializer_range: float = 0.02
    rescale_prenorm_residual: bool = True
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)  # names code in another repo
        self.head_dim = kwargs.pop("attention_head_dim", None) or self.head_dim
        self.time_step_limit = list(self.time_step_limit)
        if self.num_hidden_layers is None:
            self.num_hidden_layers = len(self.hybrid_override_pattern)
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mamba_backend" and value not in MAMBA_BACKENDS:
            raise ValueError(f"mamba_backend is {value!r}; choose one of {', '.join(map(repr, MAMBA_BACKENDS))}.")
        if name == "hybrid_override_pattern":
            if not value or set(value) - set("M*-"):
                raise ValueError(f"hybrid_override_pattern is {value!r}; the supported layers are M, * and -.")
            self.num_hidden_layers = len(value)
        super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    def _check(self) -> None:
        if self.num_hidden_layers != len(self.hybrid_override_pattern):
            raise ValueError(
                f"num_hidden_layers is {self.num_hidden_layers}, but hybrid_override_pattern has "
                f"{len(self.hybrid_override_pattern)} layers. Change both, or leave num_hidden_layers out."
            )
        check_multiple(self, "num_attention_heads", "num_key_value_heads")
        check_multiple(self, "mamba_num_heads", "n_groups")
        check_fixed(self, FIXED_OPTIONS)

    def to_dict(self) -> dict[str, Any]:
        """Leave out the back end: it is a choice for one machine, and would slow or stop a checkpoint's next user."""
        return {name: value for name, value in super().to_dict().items() if name != "mamba_backend"}
