"""The models with random weights, at the published widths unless told otherwise."""

import argparse
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.common.measure import describe
from nemotron_h_vl import (
    NemotronH_Nano_VL_V2,
    NemotronH_Nano_VL_V2_Config,
    NemotronNanoVLV2ImageProcessor,
    NemotronNanoVLV2Processor,
    NemotronParseConfig,
    NemotronParseImageProcessor,
    NemotronParseProcessor,
    RadioMBartPrefixForCausalLM,
    register,
)
from nemotron_h_vl.demo import CHECKPOINT
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM

SLICE = "M-M*-"  # five layers, with each kind among them
SMALL_VOCABULARY = 8192
NARROW_LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
}
NANO_OMNI_LAYERS = {
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
SMALL_VISION_ENCODER = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}


def nano_processor(**image_options: Any) -> NemotronNanoVLV2Processor:
    """The demo's tokenizer stands in for the published one."""
    register()
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    return NemotronNanoVLV2Processor(NemotronNanoVLV2ImageProcessor(**image_options), tokenizer)


def nano_config(
    processor: NemotronNanoVLV2Processor, layers: str = "all", **options: Any
) -> NemotronH_Nano_VL_V2_Config:
    config = NemotronH_Nano_VL_V2_Config(
        img_context_token_id=processor.image_token_id, video_context_token_id=processor.video_token_id, **options
    )
    if layers != "all":
        config.llm_config.hybrid_override_pattern = layers
    return config


def random_nano(
    config: NemotronH_Nano_VL_V2_Config, device: torch.device, dtype: torch.dtype | str
) -> NemotronH_Nano_VL_V2:
    torch.manual_seed(0)
    with device:
        return NemotronH_Nano_VL_V2._from_config(config, dtype=dtype).eval()


def random_language_model(device: torch.device, dtype: torch.dtype, **sizes: Any) -> NemotronHForCausalLM:
    torch.manual_seed(0)
    config = NemotronHConfig(**{"vocab_size": SMALL_VOCABULARY} | sizes)
    with device:
        return NemotronHForCausalLM._from_config(config, dtype=dtype).eval()


def random_parse(device: torch.device, dtype: torch.dtype | str, **sizes: Any) -> RadioMBartPrefixForCausalLM:
    torch.manual_seed(0)
    config = NemotronParseConfig(**sizes)
    with device:
        return RadioMBartPrefixForCausalLM._from_config(config, dtype=dtype).eval()


def parse_processor(vocab_size: int) -> NemotronParseProcessor:
    """Its tokens are the words w0, w1 and so on."""
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(vocab_size)}, "w3"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")
    return NemotronParseProcessor(NemotronParseImageProcessor(), tokenizer)


def add_model_arguments(parser: argparse.ArgumentParser, layers: str = SLICE, dtype: str | None = None) -> None:
    default_dtype = dtype or "bfloat16 on a GPU, else float32"
    parser.add_argument("--layers", default=layers, help="a layer pattern, or 'all' for the 62; default: %(default)s")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default=dtype, help=f"default: {default_dtype}")
    parser.add_argument("--mamba-backend", default="auto")


def nano_from_arguments(
    args: argparse.Namespace, **config_options: Any
) -> tuple[NemotronH_Nano_VL_V2, NemotronNanoVLV2Processor]:
    """The model that `add_model_arguments` describes, and its processor. Prints what it is and where it runs."""
    processor = nano_processor()
    config = nano_config(processor, args.layers, **config_options)
    config.mamba_backend = args.mamba_backend
    default_dtype = "bfloat16" if args.device.type == "cuda" else "float32"
    dtype = args.dtype or default_dtype
    print(f"{config.llm_config.num_hidden_layers} layers, {dtype}, {args.mamba_backend}; {describe(args.device)}")
    return random_nano(config, args.device, dtype), processor
