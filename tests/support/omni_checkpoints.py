"""Seeded checkpoints of Nano Omni and Super VL in the published layout, written without the model's code."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

NAMED = {0: "<unk>", 1: "<s>", 2: "</s>", 10: "<|im_start|>", 11: "<|im_end|>", 12: "<think>", 13: "</think>"}
NAMED |= {18: "<image>", 19: "<img>", 20: "</img>", 27: "<so_embedding>", 28: "<so_start>", 29: "<so_end>"}
SPECIAL = [NAMED.get(index, f"<SPECIAL_{index}>") for index in range(32)]
VOCABULARY = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
TEMPLATE = Path(__file__).with_name("omni_template.jinja").read_text()
KINDS = {"mamba": "M", "moe": "E", "attention": "*"}

STATISTICS = {"norm_mean": [0.48145466, 0.4578275, 0.40821073], "norm_std": [0.26862954, 0.26130258, 0.27577711]}
IMAGE_PATCHES = {"min_num_patches": 16, "max_num_patches": 144}  # a side can exceed the 10 x 10 position table
VIDEO_PATCHES = {"video_target_num_patches": 24, "video_maintain_aspect_ratio": True}
TINY_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VLLM_TOWER = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6}  # the smallest that it knows
LANGUAGE = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": len(VOCABULARY),
    "eos_token_id": 11,
    "max_position_embeddings": 8192,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 96,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
SOUND = {
    "model_type": "parakeet",
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "conv_kernel_size": 9,
    "convolution_bias": False,
    "subsampling_conv_channels": 8,
    "num_mel_bins": 128,
    "projection_hidden_size": 48,
    "projection_bias": False,
}


def sound(seed, samples, rate=16_000):
    """Noise that swells and fades, under a rising tone: the inputs of the recorded vectors."""
    time = np.arange(samples) / rate
    noise = np.random.RandomState(seed).standard_normal(samples) * (0.02 + 0.1 * np.sin(17 * time) ** 2)
    return (noise + 0.2 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


def _shared_config(tower):
    return {
        "torch_dtype": "float32",
        "eos_token_id": 11,
        "img_context_token_id": 18,
        "patch_size": 16,
        "downsample_ratio": 0.5,
        "force_image_size": 64,
        "vit_hidden_size": tower["hidden_size"],
        "projector_hidden_size": 128,
        "video_temporal_patch_size": 2,
        "vision_config": {**tower, **IMAGE_PATCHES, "patch_size": 16, "video_temporal_patch_size": 2},
        **STATISTICS,
    }


def nano_omni_config(tower=TINY_TOWER):
    """With `VLLM_TOWER`, it is the model behind data/omni_vectors.json."""
    name = "NemotronH_Nano_Omni_Reasoning_V3"
    config = _shared_config(tower)
    teachers = [{"name": each, "use_summary": each != "sam"} for each in ("clip", "siglip", "dino_v2", "sam")]
    args = {"model": "vit_small_patch16_224", "cpe_max_size": 160, "register_multiple": 10, "teachers": teachers}
    config["vision_config"] |= {
        "args": {**args, **IMAGE_PATCHES, "cls_token_per_teacher": True},
        "separate_video_embedder": True,
        "preferred_resolution": [64, 64],
        **VIDEO_PATCHES,
    }
    layers = {"hybrid_override_pattern": "MEM*EM*E", "routed_scaling_factor": 2.5, "time_step_limit": [0.0, 1e30]}
    return config | {
        "model_type": name,
        "architectures": [name],
        "auto_map": {"AutoConfig": f"configuration.{name}_Config", "AutoModel": f"modeling.{name}"},
        "llm_config": LANGUAGE | layers,
        "sound_config": dict(SOUND),
        "sound_context_token_id": 27,
        "video_context_token_id": 131081,
        "video_pruning_rate": 0.7,
    }


def super_vl_config(tower=TINY_TOWER):
    config = _shared_config(tower)
    config["vision_config"] |= {
        "model_type": "radio",
        "mlp_ratio": 4.0,
        "max_img_size": 160,
        "num_cls_tokens": 3,
        "num_registers": 7,
        "summary_idxs": [0, 1],
    }
    layers = {
        "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe", "mamba", "attention", "moe"],
        "mtp_layers_block_type": ["attention", "moe"],
        "num_nextn_predict_layers": 1,
        "moe_latent_size": 32,
        "routed_scaling_factor": 5.0,
    }
    return config | {
        "model_type": "nemotron_h_omni",
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "llm_config": LANGUAGE | layers,
        "sound_config": None,
        "video_context_token_id": None,
    }


# A recipe is a tensor's name, its shape, and how to draw it: a method of numpy's generator and its two arguments.


def _linear(name, outputs, inputs, gain=1.0, bias=False):
    yield f"{name}.weight", (outputs, inputs), ("normal", 0.0, gain / inputs**0.5)
    if bias:
        yield f"{name}.bias", (outputs,), ("normal", 0.0, 0.05)


def _convolution(name, shape, bias=False):
    yield f"{name}.weight", shape, ("normal", 0.0, 1.2 / math.prod(shape[1:]) ** 0.5)
    if bias:
        yield f"{name}.bias", shape[:1], ("normal", 0.0, 0.1)


def _norm(name, size, bias=False):
    yield f"{name}.weight", (size,), ("normal", 1.0, 0.1)
    if bias:
        yield f"{name}.bias", (size,), ("normal", 0.0, 0.05)


def _mlp(name, width, inner):
    yield from _linear(f"{name}.up_proj", inner, width)
    yield from _linear(f"{name}.down_proj", width, inner, 0.4)


def _language_layer(name, kind, llm):
    width = llm["hidden_size"]
    mixer = f"{name}.mixer"
    yield from _norm(f"{name}.norm", width)
    if kind == "M":
        heads = llm["mamba_num_heads"]
        inner = heads * llm["mamba_head_dim"]
        channels = inner + 2 * llm["n_groups"] * llm["ssm_state_size"]
        yield from _linear(f"{mixer}.in_proj", inner + channels + heads, width)
        yield from _convolution(f"{mixer}.conv1d", (channels, 1, llm["conv_kernel"]), True)
        yield f"{mixer}.dt_bias", (heads,), ("uniform", -3.9, -1.5)
        yield f"{mixer}.A_log", (heads,), ("uniform", math.log(0.02), math.log(2.0))
        yield f"{mixer}.D", (heads,), ("normal", 1.0, 0.2)
        yield from _norm(f"{mixer}.norm", inner)
        yield from _linear(f"{mixer}.out_proj", width, inner, 0.6)
    elif kind == "*":
        queries = llm["num_attention_heads"] * llm["head_dim"]
        keys = llm["num_key_value_heads"] * llm["head_dim"]
        yield from _linear(f"{mixer}.q_proj", queries, width, 1.5)
        yield from _linear(f"{mixer}.k_proj", keys, width)
        yield from _linear(f"{mixer}.v_proj", keys, width)
        yield from _linear(f"{mixer}.o_proj", width, queries)
    else:
        experts = llm["n_routed_experts"]
        latent = llm.get("moe_latent_size")
        yield from _linear(f"{mixer}.gate", experts, width)
        yield f"{mixer}.gate.e_score_correction_bias", (experts,), ("normal", 20.0, 0.15)
        for expert in range(experts):
            yield from _mlp(f"{mixer}.experts.{expert}", latent or width, llm["moe_intermediate_size"])
        yield from _mlp(f"{mixer}.shared_experts", width, llm["moe_shared_expert_intermediate_size"])
        if latent:
            yield from _linear(f"{mixer}.fc1_latent_proj", latent, width)
            yield from _linear(f"{mixer}.fc2_latent_proj", width, latent)


def _language(llm):
    width = llm["hidden_size"]
    yield "language_model.backbone.embeddings.weight", (llm["vocab_size"], width), ("normal", 0.0, 1.0)
    for index, kind in enumerate(llm.get("hybrid_override_pattern") or map(KINDS.get, llm["layers_block_type"])):
        yield from _language_layer(f"language_model.backbone.layers.{index}", kind, llm)
    yield from _norm("language_model.backbone.norm_f", width)
    yield from _linear("language_model.lm_head", llm["vocab_size"], width, 2.5)
    if llm.get("num_nextn_predict_layers"):
        layers = "language_model.mtp.layers"
        yield from _language_layer(f"{layers}.0", "*", llm)
        yield from _language_layer(f"{layers}.1", "E", llm)
        yield from _norm(f"{layers}.0.enorm", width)
        yield from _norm(f"{layers}.0.hnorm", width)
        yield from _linear(f"{layers}.0.eh_proj", width, 2 * width)
        yield from _norm(f"{layers}.1.final_layernorm", width)


def _vision(config):
    tower = config["vision_config"]
    width = tower.get("hidden_size", 1280)
    side = tower.get("max_img_size") or tower["args"]["cpe_max_size"]
    radio = "vision_model.radio_model"
    for name, values in STATISTICS.items():
        yield f"{radio}.input_conditioner.{name}", (3, 1, 1), np.float32(values)
    patches = f"{radio}.model.patch_generator"
    yield from _linear(f"{patches}.embedder", width, 768)
    yield from _linear(f"{patches}.video_embedder", width, 1536)
    yield f"{patches}.pos_embed", (1, (side // 16) ** 2, width), ("normal", 0.0, 0.5)
    yield f"{patches}.cls_token.token", (10, width), ("normal", 0.0, 1.0)
    for index in range(tower.get("num_hidden_layers", 32)):
        block = f"{radio}.model.blocks.{index}"
        yield from _norm(f"{block}.norm1", width, True)
        yield from _linear(f"{block}.attn.qkv", 3 * width, width, 1.0, True)
        yield from _linear(f"{block}.attn.proj", width, width, 0.3, True)
        yield from _norm(f"{block}.norm2", width, True)
        yield from _linear(f"{block}.mlp.fc1", 4 * width, width, 1.0, True)
        yield from _linear(f"{block}.mlp.fc2", width, 4 * width, 0.3, True)
    if "summary_idxs" in tower:
        yield "vision_model.summary_idxs", (2,), np.int64(tower["summary_idxs"])
        yield from _norm("vision_projector.vision_final_layernorm", width, True)
    yield from _norm("mlp1.0", 4 * width)
    yield from _linear("mlp1.1", config["projector_hidden_size"], 4 * width)
    yield from _linear("mlp1.3", config["llm_config"]["hidden_size"], config["projector_hidden_size"])


def _conformer_layer(name, sizes):
    width = sizes["hidden_size"]
    heads = sizes["num_attention_heads"]
    for part in ("feed_forward1", "self_att", "conv", "feed_forward2", "out"):
        yield from _norm(f"{name}.norm_{part}", width, True)
    for part in ("feed_forward1", "feed_forward2"):
        yield from _linear(f"{name}.{part}.linear1", sizes["intermediate_size"], width)
        yield from _linear(f"{name}.{part}.linear2", width, sizes["intermediate_size"])
    for part in ("q", "k", "v", "o", "relative_k"):
        yield from _linear(f"{name}.self_attn.{part}_proj", width, width)
    for part in ("bias_u", "bias_v"):
        yield f"{name}.self_attn.{part}", (heads, width // heads), ("normal", 0.0, 0.5)
    yield from _convolution(f"{name}.conv.pointwise_conv1", (2 * width, width, 1))
    yield from _convolution(f"{name}.conv.depthwise_conv", (width, 1, sizes["conv_kernel_size"]))
    yield from _norm(f"{name}.conv.norm", width, True)
    yield f"{name}.conv.norm.running_mean", (width,), ("normal", 0.0, 0.3)
    yield f"{name}.conv.norm.running_var", (width,), ("uniform", 0.5, 1.5)
    yield f"{name}.conv.norm.num_batches_tracked", (), np.int64([1000])
    yield from _convolution(f"{name}.conv.pointwise_conv2", (width, width, 1))


def _sound(config):
    sizes = config["sound_config"]
    if sizes is None:
        return
    width = sizes["hidden_size"]
    channels = sizes["subsampling_conv_channels"]
    encoder = "sound_encoder.encoder"
    # Nothing may read these two, so they are not the true filters and window.
    yield f"{encoder}.feature_extractor.featurizer.fb", (1, 128, 257), np.full(128 * 257, 0.5, np.float32)
    yield f"{encoder}.feature_extractor.featurizer.window", (400,), np.full(400, 0.25, np.float32)
    for index in (0, 2, 3, 5, 6):
        shape = (channels, channels, 1, 1) if index in (3, 6) else (channels, 1, 3, 3)
        yield from _convolution(f"{encoder}.subsampling.layers.{index}", shape, True)
    yield from _linear(f"{encoder}.subsampling.linear", width, channels * 16, 1.0, True)
    for index in range(sizes["num_hidden_layers"]):
        yield from _conformer_layer(f"{encoder}.layers.{index}", sizes)
    yield from _norm("sound_projection.norm", width)
    yield from _linear("sound_projection.linear1", sizes["projection_hidden_size"], width)
    yield from _linear("sound_projection.linear2", config["llm_config"]["hidden_size"], sizes["projection_hidden_size"])


def tensor_recipes(config):
    """Every published tensor, in the order in which the recorded vectors drew them. An array is a constant."""
    return [*_language(config["llm_config"]), *_vision(config), *_sound(config)]


def make_weights(config):
    rng = np.random.RandomState(0)
    weights = {}
    for name, shape, recipe in tensor_recipes(config):
        if isinstance(recipe, tuple):
            method, *arguments = recipe
            weights[name] = getattr(rng, method)(*arguments, shape).astype(np.float32)
        else:
            weights[name] = recipe.reshape(shape)
    weights["language_model.lm_head.weight"][: len(SPECIAL)] *= 0.01  # greedy decoding never picks a special token
    return weights


def write_published(folder, config, weights=None):
    """Like NVIDIA's repos, whose `auto_map`s name their own code. The template is a stand-in."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights or make_weights(config), folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = Tokenizer(models.BPE(VOCABULARY, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, special="think" not in token, normalized=False) for token in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    (name,) = config["architectures"]
    images = {
        "image_processor_type": f"{name}ImageProcessor",
        "auto_map": {
            "AutoImageProcessor": f"image_processing.{name}ImageProcessor",
            "AutoProcessor": f"processing.{name}Processor",
        },
        "patch_size": 16,
        "downsample_ratio": 0.5,
        "max_model_len": 16384,
        **STATISTICS,
        **IMAGE_PATCHES,
    }
    if "video_target_num_patches" not in config["vision_config"]:
        images |= VIDEO_PATCHES
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    files = {
        "config": config,
        "preprocessor_config": images,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
    }
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content, indent=1))
    return folder
