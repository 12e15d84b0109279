"""Write a language model as a file for llama.cpp."""

from pathlib import Path

import gguf
import torch
from torch import Tensor, nn

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.mamba import MambaMixer
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.quantization.linear import PackedLinear

PROJECTIONS = {
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "in_proj": "ssm_in",
    "out_proj": "ssm_out",
}


def write_gguf(model: NemotronHForCausalLM, path: Path) -> None:
    """The model's matrices are bfloat16 or NVFP4."""
    file = gguf.GGUFWriter(path, "nemotron_h")
    _add_sizes(file, model.config)
    _add_matrix(file, "token_embd", model.backbone.embeddings)
    _add_matrix(file, "output", model.lm_head)
    _add_floats(file, "output_norm.weight", model.backbone.norm_f.weight)
    for index, layer in enumerate(model.backbone.layers):
        _add_floats(file, f"blk.{index}.attn_norm.weight", layer.norm.weight)
        for name, module in layer.mixer.named_children():
            if name in PROJECTIONS:
                _add_matrix(file, f"blk.{index}.{PROJECTIONS[name]}", module)
        if isinstance(layer.mixer, MambaMixer):
            _add_mamba(file, f"blk.{index}", layer.mixer)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _add_sizes(file: gguf.GGUFWriter, config: NemotronHConfig) -> None:
    pattern = config.hybrid_override_pattern
    file.add_block_count(len(pattern))
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length([config.intermediate_size if kind == "-" else 0 for kind in pattern])
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv([config.num_key_value_heads if kind == "*" else 0 for kind in pattern])
    file.add_key_length(config.head_dim)
    file.add_value_length(config.head_dim)
    file.add_layer_norm_eps(config.layer_norm_epsilon)
    file.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    file.add_ssm_conv_kernel(config.conv_kernel)
    file.add_ssm_inner_size(config.mamba_num_heads * config.mamba_head_dim)
    file.add_ssm_state_size(config.ssm_state_size)
    file.add_ssm_group_count(config.n_groups)
    file.add_ssm_time_step_rank(config.mamba_num_heads)
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)


def _add_mamba(file: gguf.GGUFWriter, block: str, mixer: MambaMixer) -> None:
    _add_floats(file, f"{block}.ssm_a", -mixer.A_log.float().exp()[:, None])
    _add_floats(file, f"{block}.ssm_d", mixer.D[:, None])
    _add_floats(file, f"{block}.ssm_dt.bias", mixer.dt_bias)
    _add_floats(file, f"{block}.ssm_conv1d.weight", mixer.conv1d.weight[:, 0])
    _add_floats(file, f"{block}.ssm_conv1d.bias", mixer.conv1d.bias)
    _add_floats(file, f"{block}.ssm_norm.weight", mixer.norm.weight.view(mixer.config.n_groups, -1))


def _add_floats(file: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    file.add_tensor(name, tensor.detach().float().numpy())


def _add_matrix(file: gguf.GGUFWriter, name: str, layer: nn.Module) -> None:
    if isinstance(layer, PackedLinear):
        file.add_tensor(f"{name}.weight", _nvfp4_blocks(layer).numpy(), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
        _add_floats(file, f"{name}.scale", layer.weight_scale_2.view(1))
    else:
        as_bytes = layer.weight.detach().view(torch.uint8).numpy()
        file.add_tensor(f"{name}.weight", as_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)


def _nvfp4_blocks(layer: PackedLinear) -> Tensor:
    """A block is four scales and then their groups. In a group, byte i holds the columns i and i + 8."""
    rows = layer.out_features
    groups = torch.stack([layer.weight & 15, layer.weight >> 4], dim=-1).view(rows, -1, 16)
    pairs = groups[..., :8] | groups[..., 8:] << 4
    scales = layer.weight_scale.view(torch.uint8)
    return torch.cat([scales.view(rows, -1, 4), pairs.view(rows, -1, 32)], dim=-1).flatten(1)
