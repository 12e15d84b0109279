"""Each command, given a checkpoint with one damaged file, names that file and gives no traceback."""

import json
import random
import shutil

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from PIL import Image
from support import clip, parse_checkpoints, published_file
from support.modelopt_exports import make_export, settings, write
from transformers import AutoModel

from nemotron_h_vl import NemotronH_Nano_VL_V2_Config, NemotronParseConfig, demo
from nemotron_h_vl.checkpoints.checks import check_config
from nemotron_h_vl.cli.main import main

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4999999999\n"
SHARD = "model-00002-of-00002.safetensors"
DAMAGE = {
    "cut": (lambda content: content[: len(content) // 2], "cut off or damaged"),
    "empty": (lambda _: b"", "cut off or damaged"),
    "pointer": (lambda _: POINTER, "git lfs pull"),
    "list": (lambda _: b"[]", "cut off or damaged"),
}


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("nano"), make_export("FP8")[0], beside=settings("FP8"), sharded=True)
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    return folder


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    return parse_checkpoints.write_published(tmp_path_factory.mktemp("parse"), parse_checkpoints.make_config())


@pytest.fixture
def complaint(tmp_path, capsys):
    """Runs a command that has to fail, and returns its last line."""
    (tmp_path / "cases.jsonl").write_text('{"messages": [{"role": "user", "content": "What?"}]}')
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(clip(0, 16, 16, 2)):
        Image.fromarray(np.array(frame)).save(tmp_path / "frames" / f"{number}.png")
    commands = {
        "ask": ["What?", "--model"],
        "chat": ["--model"],
        "tiles": [tmp_path / "frames", "--output", tmp_path / "sheet.png", "--model"],
        "reference": [tmp_path / "cases.jsonl", tmp_path / "out.jsonl", "--model"],
        "parse": [demo.SCENE, "--output", tmp_path, "--model"],
    }

    def run(command, folder, *flags):
        arguments = [folder, tmp_path / "out"] if command == "export" else [*commands[command], folder]
        assert main([command, *map(str, arguments), *flags]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "name",
    [
        SHARD,
        "model.safetensors.index.json",
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
        "preprocessor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_damaged_file_of_nano(nano, tmp_path, complaint, name):
    path = shutil.copytree(nano, tmp_path / "model") / name
    content = path.read_bytes()
    kinds = random.Random(name).sample([*DAMAGE, "cut"], 5)
    for command, kind in zip(["ask", "chat", "tiles", "reference", "export"], kinds, strict=True):
        damage, advice = DAMAGE[kind]
        path.write_bytes(damage(content))
        line = complaint(command, path.parent)
        assert str(path) in line
        assert advice in line


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "preprocessor_config.json"])
def test_a_damaged_or_missing_file_of_parse(parse, tmp_path, complaint, name):
    path = shutil.copytree(parse, tmp_path / "model") / name
    path.write_bytes(POINTER)
    assert f"{path} is a Git LFS pointer" in complaint("parse", path.parent)
    path.unlink()
    assert name in complaint("parse", path.parent)


def test_a_missing_shard_and_a_cut_template(nano, tmp_path, complaint):
    (shutil.copytree(nano, tmp_path / "model") / SHARD).unlink()
    assert f"{SHARD} is missing" in complaint("ask", tmp_path / "model")
    template = shutil.copytree(demo.CHECKPOINT, tmp_path / "demo") / "chat_template.jinja"
    template.write_bytes(template.read_bytes()[:1000])
    assert "chat_template.jinja" in complaint("export", template.parent)


def test_from_pretrained_names_the_file_too(nano, tmp_path):
    (shutil.copytree(nano, tmp_path / "model") / SHARD).write_bytes(POINTER)
    with pytest.raises(OSError, match=f"{SHARD} is a Git LFS pointer"):
        AutoModel.from_pretrained(tmp_path / "model")


def test_a_damaged_adapter(published, model, tmp_path, complaint):
    get_peft_model(model, LoraConfig(target_modules=["in_proj"])).save_pretrained(tmp_path / "adapter")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        path = tmp_path / "adapter" / name
        content = path.read_bytes()
        for damage, advice in DAMAGE.values():
            path.write_bytes(damage(content))
            line = complaint("export", published, f"--adapter={path.parent}")
            assert str(path) in line
            assert advice in line


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llm_config.hidden_size", "64", "'llm_config.hidden_size' is '64', and must be an integer."),
        ("llm_config.hidden_size", 32, "config.json makes it [32, 128]"),
        ("llm_config.n_groups", 0, "'llm_config.n_groups' is 0, and must be 1 or more."),
        ("llm_config.chunk_size", None, "'llm_config.chunk_size' is None"),
        ("llm_config.layer_norm_epsilon", "1e-5", "must be a number"),
        ("llm_config.mlp_bias", "false", "must be true or false"),
        ("llm_config.mlp_hidden_act", "rellu", "config.json cannot be used: KeyError: 'rellu'"),
        ("llm_config", [], "'llm_config' is [], and must be an object."),
        ("vision_config.patch_size", -16, "'vision_config.patch_size' is -16"),
        ("eos_token_id", "5", "must be an integer or a list"),
        ("torch_dtype", "float17", "config.json cannot be used"),
    ],
)
def test_a_config_of_wrong_types_or_sizes(published, tmp_path, complaint, key, value, message):
    path = shutil.copytree(published, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    part, _, name = key.rpartition(".")
    (config[part] if part else config)[name] = value
    path.write_text(json.dumps(config))
    assert message in complaint("ask", path.parent)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("generation_config.json", "eos_token_id", [5, "6"], "'eos_token_id[1]' is '6', and must be an integer."),
        ("preprocessor_config.json", "norm_mean", "imagenet", "'norm_mean' is 'imagenet', and must be a list."),
        ("preprocessor_config.json", "max_num_tiles", 0, "'max_num_tiles' is 0, and must be 1 or more."),
    ],
)
def test_other_settings_of_wrong_types(nano, tmp_path, complaint, name, key, value, message):
    path = shutil.copytree(nano, tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert f"{path} cannot be used: {message} Correct it" in complaint("ask", path.parent)


@pytest.mark.parametrize(
    ("name", "config_class"), [("nano-vl", NemotronH_Nano_VL_V2_Config), ("parse-3.5", NemotronParseConfig)]
)
def test_the_published_configs_pass_until_a_value_is_wrong(name, config_class):
    saved = json.loads(published_file("config.json", name).read_text())
    check_config(config_class, saved)
    with pytest.raises(ValueError, match=r"'eos_token_id' is 1\.5"):
        check_config(config_class, saved | {"eos_token_id": 1.5})
