"""Seeded Parse checkpoints in the published layout, written without the model's code."""

import json
import math

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl import (
    NemotronParseConfig,
    NemotronParseImageProcessor,
    NemotronParseProcessor,
    RadioMBartPrefixForCausalLM,
)

CONTROLS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
TASKS = """output_plain output_markdown output_no_text output_ocr predict_bbox no_bbox bbox no_classes predict_classes
    predict_text_in_pic predict_no_text_in_pic"""
CLASSES = """Text Title Section-header List-item TOC Bibliography Footnote Page-header Page-footer Picture Formula Code
    Table Caption Chart"""
BASE = [*CONTROLS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
ADDED = [f"<{task}>" for task in TASKS.split()]
ADDED += [f"<{axis}_{round(i / count, 4)}>" for axis, count in (("x", 1024), ("y", 1280)) for i in range(count)]
ADDED += [f"<class_{name}>" for name in CLASSES.split()]
IDS = {token: i for i, token in enumerate(BASE + ADDED)}
DECODER = {
    "vocab_size": 64 * math.ceil(len(IDS) / 64),
    "d_model": 128,
    "decoder_layers": 2,
    "decoder_ffn_dim": 192,
    "decoder_attention_heads": 4,
    "self_attention_kv_heads": 2,
}
TINY_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
PLAIN = {"repetition_penalty": 1.0, "forced_eos_token_id": None}  # the decoding of the recorded vectors


def make_config(vision=TINY_TOWER, image_size=(256, 192), **decoder):
    args = NemotronParseConfig().encoder.args | {"model": "vit_small_patch16_224", "cpe_max_size": 256}
    return NemotronParseConfig(
        encoder={"args": args, **vision},
        decoder=DECODER | decoder,
        image_size=image_size,
        max_sequence_length=512,
        class_token_start_idx=IDS["<class_Text>"],
        architectures=["RadioMBartPrefixForCausalLM"],
        dtype="float32",
    )


def conformance_config():
    """The model behind data/parse_vectors.json, with vLLM's smallest tower."""
    return make_config(vision={})


def tensor_recipes(config):
    """(name, shape, mean, std) for every drawn tensor, in the order in which the recorded vectors drew them."""

    def linear(name, *shape, gain=1.0, bias=True):
        yield f"{name}.weight", shape, 0.0, gain / math.sqrt(math.prod(shape[1:]))
        if bias:
            yield f"{name}.bias", shape[:1], 0.0, 0.1 * gain

    def norm(name, size):
        yield f"{name}.weight", (size,), 1.0, 0.2
        yield f"{name}.bias", (size,), 0.0, 0.1

    (width, depth, _, mlp_width), text = config.encoder.sizes, config.decoder
    vit, cells = "encoder.model_encoder.radio_model.model", (config.encoder.args["cpe_max_size"] // 16) ** 2
    yield from linear(f"{vit}.patch_generator.embedder", width, 768, bias=False)
    yield f"{vit}.patch_generator.pos_embed", (1, cells, width), 0.0, 3.0
    yield f"{vit}.patch_generator.cls_token.token", (10, width), 0.0, 1.0
    for block in (f"{vit}.blocks.{i}" for i in range(depth)):
        yield from norm(f"{block}.norm1", width)
        yield from linear(f"{block}.attn.qkv", 3 * width, width, gain=1.3)
        yield from linear(f"{block}.attn.proj", width, width, gain=0.4)
        yield from norm(f"{block}.norm2", width)
        yield from linear(f"{block}.mlp.fc1", mlp_width, width)
        yield from linear(f"{block}.mlp.fc2", width, mlp_width, gain=0.5)

    size, keys = text.d_model, text.d_model * text.self_attention_kv_heads // text.decoder_attention_heads
    yield from linear("encoder.conv1", size, width, 1)
    yield from linear("encoder.conv2", size, size, 1, 4, bias=False)
    yield from linear("encoder.sum_proj", size, 2 * width)
    for number in (1, 2, 3):
        yield from norm(f"encoder.layer_norm{number}", size)

    yield "decoder.embed_tokens.weight", (text.vocab_size, size), 0.0, 2.5 / math.sqrt(size)
    yield from norm("decoder.layernorm_embedding", size)
    for layer in (f"decoder.layers.{i}" for i in range(text.decoder_layers)):
        yield from norm(f"{layer}.self_attn_layer_norm", size)
        for name, outputs, gain in (("q", size, 1.4), ("k", keys, 1.4), ("v", keys, 1.0), ("out", size, 2.5)):
            yield from linear(f"{layer}.self_attn.{name}_proj", outputs, size, gain=gain)
        yield from norm(f"{layer}.final_layer_norm", size)
        yield from linear(f"{layer}.fc1", text.decoder_ffn_dim, size)
        yield from linear(f"{layer}.fc2", size, text.decoder_ffn_dim, gain=3.0)
    yield from norm("decoder.layer_norm", size)
    if config.num_extra_heads:
        yield from linear("decoder.extra_proj.0", size, size, gain=0.4)
        yield from linear("decoder.extra_heads.0", size, size)


def make_weights(config):
    rng, radio = np.random.RandomState(0), "encoder.model_encoder.radio_model"
    weights = {
        name: torch.from_numpy(rng.normal(mean, std, shape)).float()
        for name, shape, mean, std in tensor_recipes(config)
    }
    weights["decoder.embed_tokens.weight"][len(IDS) :] = 0  # spare rows have no token
    weights["decoder.layer_norm.weight"][::2] *= -1  # or the tied head would predict the token that it was given
    weights[f"{radio}.summary_idxs"] = torch.arange(2)
    for name, values in (("mean", OPENAI_CLIP_MEAN), ("std", OPENAI_CLIP_STD)):
        weights[f"{radio}.input_conditioner.norm_{name}"] = torch.tensor(values).view(3, 1, 1)
    return weights


def make_model(config=None):
    config = config or make_config()
    model, weights = RadioMBartPrefixForCausalLM(config), make_weights(config)
    model.load_state_dict(weights | {"lm_head.weight": weights["decoder.embed_tokens.weight"]})
    return model.eval()


@torch.no_grad()
def fit_draft_head(model, inputs, **decoding):
    """By least squares, so that it guesses right at two steps in three of the answers to these inputs."""
    ids, start = model.generate(**inputs, **decoding), inputs["input_ids"].shape[1]
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    states = model(**{**inputs, **text}, output_hidden_states=True).hidden_states[-1]
    steps = torch.tensor([step for step in range(start - 1, ids.shape[1] - 2) if step % 3])
    decoder, head = model.decoder, model.decoder.extra_heads[0]
    given = states[:, steps] + decoder.extra_proj[0](decoder.embed_tokens(ids[:, steps + 1]))
    wanted = decoder.embed_tokens.weight[ids[:, steps + 2]]
    head.weight.copy_((torch.linalg.pinv(given.flatten(0, 1)) @ wanted.flatten(0, 1)).T)
    head.bias.zero_()


def make_tokenizer():
    """Bytes and the added tokens in the published order. Unless told not to, it adds `<s>` and `</s>`."""
    tokenizer = Tokenizer(models.BPE({token: IDS[token] for token in BASE}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in BASE[:4] + ADDED])
    return tokenizer


def make_processor(config=None):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), **CONTROLS)
    return NemotronParseProcessor(NemotronParseImageProcessor((config or make_config()).image_size), tokenizer)


def write_published(folder, config, weights=None):
    """Like NVIDIA's repo, with `auto_map`s that name its own code. That code fails if it is run."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights or make_weights(config), folder / "model.safetensors", metadata={"format": "pt"})
    make_tokenizer().save(str(folder / "tokenizer.json"))
    for module in ("config", "modeling", "processor"):
        (folder / f"hf_nemotron_parse_{module}.py").write_text("raise SystemExit('the published code was run')\n")

    for_pages = {
        f"Auto{name}": f"hf_nemotron_parse_processor.NemotronParse{name}" for name in ("ImageProcessor", "Processor")
    }
    settings = config.to_diff_dict()
    settings["torch_dtype"], settings["encoder"]["model_type"] = settings.pop("dtype"), ""
    settings["auto_map"] = for_pages | {
        "AutoConfig": "hf_nemotron_parse_config.NemotronParseConfig",
        "AutoModel": "hf_nemotron_parse_modeling.NemotronParseForConditionalGeneration",
    }
    pages = NemotronParseImageProcessor(config.image_size).to_dict()
    files = {
        "config": settings,
        "preprocessor_config": pages | {"auto_map": for_pages, "processor_class": "NemotronParseProcessor"},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **CONTROLS},
        "generation_config": {"eos_token_id": 2, "forced_eos_token_id": 2, "pad_token_id": 1, "bos_token_id": 0}
        | {"max_new_tokens": 256, "repetition_penalty": 1.1},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return folder
