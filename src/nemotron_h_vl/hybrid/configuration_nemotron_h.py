"""Sizes of the NemotronH language model."""

import math
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from nemotron_h_vl.hf.configs import check_fixed, check_multiple
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.hybrid.layer_patterns import NAMES, agreed_pattern, check_pattern, pattern_of

MAMBA_BACKENDS = ("auto", "cuda", "torch")
# Options of the published configuration class that have one supported value.
FIXED_OPTIONS = {"mamba_hidden_act": "silu", "sliding_window": None, "tie_word_embeddings": False}
FIXED_EXPERT_OPTIONS = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
PATTERN_OF_12B = "M-M-M-M*-" * 6 + "M-M-M-M-"
EXPERT_SIZES = (
    "n_routed_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "moe_shared_expert_intermediate_size",
)
EXPERT_KEYS = (*EXPERT_SIZES, "moe_latent_size", "routed_scaling_factor", "norm_topk_prob", *FIXED_EXPERT_OPTIONS)
DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_hybrid_override_pattern")


class NemotronHConfig(SavesCode, PreTrainedConfig):
    """A stack of Mamba-2 (`M`), attention (`*`), MLP (`-`) and expert (`E`) layers. The defaults are the 12B model's.

    The order may also be given as a list of names, `layers_block_type`. It is saved as `hybrid_override_pattern`.
    """

    model_type = "nemotron_h"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012  # Trainer adds a list to it

    vocab_size: int = 132096
    hidden_size: int = 5120
    hybrid_override_pattern: str = None  # type: ignore[assignment]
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

    # A config with expert layers has to give these four.
    n_routed_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    moe_shared_expert_intermediate_size: int = 0
    moe_latent_size: int | None = None
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True
    # Not read by the model here. vLLM looks for them.
    n_group: int = 1
    topk_group: int = 1
    n_shared_experts: int = 1

    # The draft head, for multi-token prediction.
    num_nextn_predict_layers: int = 0
    mtp_hybrid_override_pattern: str = None  # type: ignore[assignment]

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
        # The published classes have the names of ours, which saving writes. Code in another repo would be fetched.
        named = kwargs.pop("auto_map", None) or {}
        if named and not any("--" in reference for reference in named.values()):
            self.auto_map = named
        self.head_dim = kwargs.pop("attention_head_dim", None) or self.head_dim
        self.time_step_limit = list(self.time_step_limit)
        self._read_patterns(kwargs)
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        self._check()

    def _read_patterns(self, kwargs: dict[str, Any]) -> None:
        lists = {key: kwargs.pop(key, None) for key in ("layers_block_type", "layer_types")}
        pattern = agreed_pattern("hybrid_override_pattern", self.hybrid_override_pattern, lists)
        if pattern is None and self.n_routed_experts:
            raise ValueError("The config has experts, but neither hybrid_override_pattern nor layers_block_type.")
        stated_depth = self.num_hidden_layers
        self.hybrid_override_pattern = pattern or PATTERN_OF_12B
        if stated_depth is not None:
            self.num_hidden_layers = stated_depth

        lists = {"mtp_layers_block_type": kwargs.pop("mtp_layers_block_type", None)}
        pattern = agreed_pattern("mtp_hybrid_override_pattern", self.mtp_hybrid_override_pattern, lists)
        self.mtp_hybrid_override_pattern = pattern or "*E"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mamba_backend" and value not in MAMBA_BACKENDS:
            raise ValueError(f"mamba_backend is {value!r}; choose one of {', '.join(map(repr, MAMBA_BACKENDS))}.")
        is_left_out = value is None and name not in vars(self)
        if name.endswith("hybrid_override_pattern") and not is_left_out:
            check_pattern(name, value)
            if name == "hybrid_override_pattern":
                self.num_hidden_layers = len(value)
        super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    @property
    def layers_block_type(self) -> list[str]:
        return [NAMES[letter] for letter in self.hybrid_override_pattern]

    @layers_block_type.setter
    def layers_block_type(self, names: Sequence[str]) -> None:
        self.hybrid_override_pattern = pattern_of("layers_block_type", names)

    @property
    def has_experts(self) -> bool:
        in_draft_head = bool(self.num_nextn_predict_layers) and "E" in self.mtp_hybrid_override_pattern
        return in_draft_head or "E" in self.hybrid_override_pattern

    def _check(self) -> None:
        if self.num_hidden_layers != len(self.hybrid_override_pattern):
            raise ValueError(
                f"num_hidden_layers is {self.num_hidden_layers}, but hybrid_override_pattern has "
                f"{len(self.hybrid_override_pattern)} layers. Change both, or leave num_hidden_layers out."
            )
        check_multiple(self, "num_attention_heads", "num_key_value_heads")
        check_multiple(self, "mamba_num_heads", "n_groups")
        check_fixed(self, FIXED_OPTIONS)
        if self.num_nextn_predict_layers not in (None, 0, 1):
            raise ValueError(f"num_nextn_predict_layers is {self.num_nextn_predict_layers!r}; it may be 0 or 1.")
        if self.has_experts:
            self._check_experts()

    def _check_experts(self) -> None:
        check_fixed(self, FIXED_EXPERT_OPTIONS)
        for name in EXPERT_SIZES:
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"The config has expert layers, so it needs a positive {name}, not {size!r}.")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError(
                f"num_experts_per_tok, {self.num_experts_per_tok}, exceeds n_routed_experts, {self.n_routed_experts}."
            )

    def to_dict(self) -> dict[str, Any]:
        """Leave out the back end: it is a choice for one machine, and would slow or stop a checkpoint's next user."""
        left_out = ["mamba_backend"]
        # Other libraries take the mere presence of these keys for the parts that they describe.
        if not self.has_experts:
            left_out += EXPERT_KEYS
        if not self.num_nextn_predict_layers:
            left_out += DRAFT_KEYS
        return {name: value for name, value in super().to_dict().items() if name not in left_out}
