"""llama.cpp on the same weights, where its `llama-bench` is on the PATH."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch

NAMES = {"norm": "attn_norm", "mixer.up_proj": "ffn_up", "mixer.down_proj": "ffn_down", "mixer.o_proj": "attn_output"}
NAMES |= {"mixer.q_proj": "attn_q", "mixer.k_proj": "attn_k", "mixer.v_proj": "attn_v", "mixer.norm": "ssm_norm"}
NAMES |= {"mixer.in_proj": "ssm_in", "mixer.out_proj": "ssm_out", "mixer.conv1d": "ssm_conv1d"}


def tensors_of(model: Any) -> dict[str, torch.Tensor]:
    stack = model.backbone
    tensors = {"token_embd.weight": stack.embeddings.weight, "output_norm.weight": stack.norm_f.weight}
    tensors["output.weight"] = model.lm_head.weight
    for index, layer in enumerate(stack.layers):
        own = {
            f"{NAMES[path]}.{kind}": tensor
            for path, module in layer.named_modules()
            for kind, tensor in module.named_parameters(recurse=False)
            if path in NAMES
        }
        if hasattr(mixer := layer.mixer, "A_log"):
            own |= {"ssm_a": -mixer.A_log.float().exp()[:, None], "ssm_d": mixer.D[:, None].float()}
            own |= {"ssm_dt.bias": mixer.dt_bias, "ssm_conv1d.weight": mixer.conv1d.weight[:, 0].float()}
            own["ssm_norm.weight"] = mixer.norm.weight.view(model.config.n_groups, -1).float()
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in own.items()}
    return tensors


def write_gguf(model: Any, path: Path) -> None:
    config, file = model.config, gguf.GGUFWriter(path, "nemotron_h")
    pattern = config.hybrid_override_pattern
    file.add_block_count(len(pattern))
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length([config.intermediate_size * (kind == "-") for kind in pattern])
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv([config.num_key_value_heads * (kind == "*") for kind in pattern])
    file.add_key_length(config.head_dim)
    file.add_value_length(config.head_dim)
    file.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    file.add_ssm_conv_kernel(config.conv_kernel)
    file.add_ssm_inner_size(config.mamba_num_heads * config.mamba_head_dim)
    file.add_ssm_state_size(config.ssm_state_size)
    file.add_ssm_group_count(config.n_groups)
    file.add_ssm_time_step_rank(config.mamba_num_heads)
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    for name, tensor in tensors_of(model).items():
        if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
            file.add_tensor(name, tensor.detach().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            file.add_tensor(name, tensor.detach().float().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_bench(model: Any, prompt: int, steps: int) -> tuple[str, float, float] | None:
    """Its build, and its median seconds for the prompt and for a step."""
    if shutil.which("llama-bench") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "slice.gguf"))
        options = {
            "-m": path,
            "-p": prompt,
            "-n": steps,
            "-t": torch.get_num_threads(),
            "-ngl": 0,
            "-r": 3,
            "-o": "json",
        }
        command = ["llama-bench", *(str(word) for option in options.items() for word in option)]
        prefill, decoding = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    first, second = (torch.tensor(each["samples_ns"]).median().item() / 1e9 for each in (prefill, decoding))
    return prefill["build_commit"], first, second / steps
