"""The least time that the hardware allows, from its measured rates.

A decoding step must read its weights and its cache once, so the memory's bandwidth bounds it. A prompt must do its
multiplications, so the rate of a large matrix product bounds it.
"""

from torch import nn

from benchmarks.common.memory_speed import bytes_of_a_step
from benchmarks.gpu_check.results import Record
from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronHForCausalLM, RadioMBartPrefixForCausalLM

CACHE_ITEM_BYTES = 2  # keys and values are in bfloat16
STATE_ITEM_BYTES = 4  # the recurrent state is in float32


class DecodingLimits:
    def __init__(self, language_model: NemotronHForCausalLM, machine: Record) -> None:
        self.weight_bytes = bytes_of_a_step(language_model)
        self.sizes = language_model.config
        self.bandwidth = machine["bandwidth"]
        self.mamba_layers = self.sizes.hybrid_override_pattern.count("M")
        self.attention_layers = self.sizes.hybrid_override_pattern.count("*")

    def tokens_a_second(self, batch: int, context: int) -> float:
        return batch * self.bandwidth / self.bytes_a_step(batch, context)

    def bytes_a_step(self, batch: int, context: int) -> int:
        """The recurrent state is both read and written. Experts are counted for one row."""
        return self.weight_bytes + batch * (2 * self._state_bytes() + self._key_value_bytes(context))

    def _state_bytes(self) -> int:
        layer = self.sizes.mamba_num_heads * self.sizes.mamba_head_dim * self.sizes.ssm_state_size
        return self.mamba_layers * layer * STATE_ITEM_BYTES

    def _key_value_bytes(self, context: int) -> int:
        layer = 2 * context * self.sizes.num_key_value_heads * self.sizes.head_dim
        return self.attention_layers * layer * CACHE_ITEM_BYTES


class NanoLimits(DecodingLimits):
    def __init__(self, model: NemotronH_Nano_VL_V2, machine: Record) -> None:
        super().__init__(model.language_model, machine)
        self.model = model
        self.flops = machine["flops"]

    def memory(self, context: int) -> int:
        return stored_bytes(self.model) + self._state_bytes() + self._key_value_bytes(context)

    def first_token_seconds(self, tiles: int, tokens: int) -> float:
        projector = tiles * self.model.num_image_token * matrix_entries(self.model.mlp1)
        return self.vision_seconds(tiles) + self._seconds(projector) + self.prefill_seconds(tokens)

    def vision_seconds(self, tiles: int) -> float:
        config = self.model.config.vision_config
        tokens = config.num_prefix_tokens + (self.model.config.force_image_size // config.patch_size) ** 2
        attention = config.sizes.num_hidden_layers * 2 * tokens * config.sizes.hidden_size
        return self._seconds(tiles * tokens * (matrix_entries(self.model.vision_model) + attention))

    def prefill_seconds(self, tokens: int) -> float:
        sizes = self.sizes
        # Two products, over half of the positions on average.
        attention = self.attention_layers * tokens * sizes.num_attention_heads * sizes.head_dim
        inner = sizes.mamba_num_heads * sizes.mamba_head_dim
        within_chunk = sizes.chunk_size * (sizes.n_groups * sizes.ssm_state_size + inner)
        through_state = 2 * inner * sizes.ssm_state_size
        scan = self.mamba_layers * (within_chunk + through_state)
        return self._seconds(tokens * (matrix_entries(self.model.language_model.backbone) + attention + scan))

    def _seconds(self, multiplications: int) -> float:
        return 2 * multiplications / self.flops


def parse_tokens_a_second(model: RadioMBartPrefixForCausalLM, machine: Record, batch: int, context: int) -> float:
    sizes = model.config.decoder
    weights = stored_bytes(model.decoder.layers) + stored_bytes(model.lm_head)
    keys_and_values = sizes.decoder_layers * 2 * context * sizes.self_attention_kv_heads * sizes.head_dim
    return batch * machine["bandwidth"] / (weights + batch * keys_and_values * CACHE_ITEM_BYTES)


def stored_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def matrix_entries(module: nn.Module) -> int:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return sum(layer.in_features * layer.out_features for layer in layers)
