"""Seeded checkpoints in the published layout, written without the model's code."""

import json

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronH_Nano_VL_V2_Config, NemotronNanoVLV2ImageProcessor

SPECIAL = ["<unk>", "<s>", "</s>", "<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>", "<image>", "<img>", "</img>"]
SPECIAL += ["<video>"]
VOCABULARY = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
TILE = 64
LANGUAGE = {
    "vocab_size": len(VOCABULARY),
    "eos_token_id": VOCABULARY["<SPECIAL_12>"],
    "hidden_size": 64,
    "hybrid_override_pattern": "M-M*-M*-",
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
TINY_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def make_config(vision=TINY_TOWER, **language):
    args = NemotronH_Nano_VL_V2_Config().vision_config.args
    args.update(model="vit_small_patch16_224", cpe_max_size=160, register_multiple=8)
    return NemotronH_Nano_VL_V2_Config(
        llm_config=LANGUAGE | language,
        vision_config={"args": args, **vision},
        force_image_size=TILE,
        projector_hidden_size=128,
        img_context_token_id=VOCABULARY["<image>"],
        video_context_token_id=VOCABULARY["<video>"],
        eos_token_id=VOCABULARY["<SPECIAL_12>"],
        architectures=["NemotronH_Nano_VL_V2"],
        dtype="float32",
    )


def conformance_config():
    """The model behind data/nano_vectors.json: vLLM's smallest tower, and its way of resampling positions."""
    return make_config(vision={"align_corners": False})


def tensor_recipes(config):
    """(name, shape, draw) for every published tensor, in the order in which the recorded vectors drew them.

    The weights are of order one, and decays are slow. With the usual initialisation a broken cache would move the
    logits by only 1e-7.
    """

    def normal(name, shape, std=1.0, mean=0.0):
        yield name, shape, lambda rng: mean + std * rng.standard_normal(shape)

    def linear(name, outputs, inputs, gain=1.0, bias=False):
        yield from normal(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
        if bias:
            yield from normal(f"{name}.bias", (outputs,), 0.05)

    def norm(name, size, bias=False):
        yield from normal(f"{name}.weight", (size,), 0.1, 1.0)
        if bias:
            yield from normal(f"{name}.bias", (size,), 0.05)

    llm, args, radio = config.llm_config, config.vision_config.args, "vision_model.radio_model"
    width, depth, _, mlp_width = config.vision_config.sizes
    classes, multiple = len(args["teachers"]), args["register_multiple"]
    yield f"{radio}.input_conditioner.norm_mean", (3, 1, 1), lambda _: np.reshape(config.norm_mean, (3, 1, 1))
    yield f"{radio}.input_conditioner.norm_std", (3, 1, 1), lambda _: np.reshape(config.norm_std, (3, 1, 1))
    yield from linear(f"{radio}.model.patch_generator.embedder", width, 3 * 16 * 16)
    yield from normal(f"{radio}.model.patch_generator.pos_embed", (1, (args["cpe_max_size"] // 16) ** 2, width), 0.5)
    yield from normal(
        f"{radio}.model.patch_generator.cls_token.token", (classes + multiple - classes % multiple, width)
    )
    for block in (f"{radio}.model.blocks.{i}" for i in range(depth)):
        yield from norm(f"{block}.norm1", width, True)
        yield from linear(f"{block}.attn.qkv", 3 * width, width, 1.0, True)
        yield from linear(f"{block}.attn.proj", width, width, 0.3, True)
        yield from norm(f"{block}.norm2", width, True)
        yield from linear(f"{block}.mlp.fc1", mlp_width, width, 1.0, True)
        yield from linear(f"{block}.mlp.fc2", width, mlp_width, 0.3, True)

    hidden, heads = llm.hidden_size, llm.mamba_num_heads
    yield from norm("mlp1.0", 4 * width)
    yield from linear("mlp1.1", config.projector_hidden_size, 4 * width)
    yield from linear("mlp1.3", hidden, config.projector_hidden_size)

    yield from normal("language_model.backbone.embeddings.weight", (llm.vocab_size, hidden))
    for i, kind in enumerate(llm.hybrid_override_pattern):
        yield from norm(f"language_model.backbone.layers.{i}.norm", hidden)
        mixer = f"language_model.backbone.layers.{i}.mixer"
        if kind == "M":
            inner = heads * llm.mamba_head_dim
            channels = inner + 2 * llm.n_groups * llm.ssm_state_size
            yield from linear(f"{mixer}.in_proj", inner + channels + heads, hidden)
            yield from normal(f"{mixer}.conv1d.weight", (channels, 1, llm.conv_kernel), 0.6)
            yield from normal(f"{mixer}.conv1d.bias", (channels,), 0.1)
            yield f"{mixer}.dt_bias", (heads,), lambda rng: np.log(np.expm1(rng.uniform(0.02, 0.2, heads)))
            yield f"{mixer}.A_log", (heads,), lambda rng: rng.uniform(np.log(0.02), np.log(2.0), heads)
            yield from normal(f"{mixer}.D", (heads,), 0.2, 1.0)
            yield from norm(f"{mixer}.norm", inner)
            yield from linear(f"{mixer}.out_proj", hidden, inner, 0.6)
        elif kind == "*":
            queries, keys = llm.num_attention_heads * llm.head_dim, llm.num_key_value_heads * llm.head_dim
            yield from linear(f"{mixer}.q_proj", queries, hidden, 1.5)
            yield from linear(f"{mixer}.k_proj", keys, hidden)
            yield from linear(f"{mixer}.v_proj", keys, hidden)
            yield from linear(f"{mixer}.o_proj", hidden, queries)
        else:
            yield from linear(f"{mixer}.up_proj", llm.intermediate_size, hidden)
            yield from linear(f"{mixer}.down_proj", hidden, llm.intermediate_size, 0.4)
    yield from norm("language_model.backbone.norm_f", hidden)
    yield from linear("language_model.lm_head", llm.vocab_size, hidden, 2.5)


def make_weights(config):
    rng = np.random.RandomState(0)
    weights = {name: draw(rng) for name, _, draw in tensor_recipes(config)}
    weights["language_model.lm_head.weight"][: len(SPECIAL)] *= 0.01  # greedy decoding never picks a special token
    return {name: torch.from_numpy(values).float() for name, values in weights.items()}


def make_model(vision=TINY_TOWER, **language):
    config = make_config(vision, **language)
    model = NemotronH_Nano_VL_V2(config)
    model.load_state_dict(make_weights(config))
    return model.eval()


def make_tokenizer(vocabulary=VOCABULARY, merges=()):
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL])
    return tokenizer


def make_merging_tokenizer():
    """Like the published one, it adds `<s>` and joins a space to the word after it, here only to "Frame"."""
    tokenizer = make_tokenizer(VOCABULARY | {"ĠF": len(VOCABULARY)}, [("Ġ", "F")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", VOCABULARY["<s>"])])
    return tokenizer


def write_published(folder, config, weights=None):
    """Like NVIDIA's repo: no pad token, and `auto_map`s that name its own code. That code fails if it is run."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights or make_weights(config), folder / "model.safetensors", metadata={"format": "pt"})
    make_tokenizer().save(str(folder / "tokenizer.json"))
    for module in ("configuration", "modeling", "processing", "image_processing"):
        (folder / f"{module}.py").write_text("raise SystemExit('the published code was run')\n")

    settings = config.to_diff_dict()
    settings["torch_dtype"] = settings.pop("dtype")
    settings["auto_map"] = {
        "AutoConfig": "configuration.NemotronH_Nano_VL_V2_Config",
        "AutoModel": "modeling.NemotronH_Nano_VL_V2",
        "AutoModelForCausalLM": "modeling.NemotronH_Nano_VL_V2",
    }
    settings["llm_config"]["auto_map"] = {"AutoConfig": "another/repo--configuration_nemotron_h.NemotronHConfig"}
    settings["vision_config"]["auto_map"] = {"AutoConfig": "another/repo--hf_model.RADIOConfig"}
    del settings["vision_config"]["model_type"]
    images = NemotronNanoVLV2ImageProcessor(image_size=TILE).to_dict()
    images["auto_map"]["AutoProcessor"] = "processing.NemotronNanoVLV2Processor"
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<SPECIAL_12>"}
    files = {"config": settings, "preprocessor_config": images, "tokenizer_config": tokenizer | {"unk_token": "<unk>"}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return folder
