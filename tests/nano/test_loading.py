import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import PACKAGE, ROOT, checkpoints, clip, picture, put_in_hub_cache, run_python
from transformers import AutoModelForCausalLM, GenerationConfig

from nemotron_h_vl import NemotronH_Nano_VL_V2

PROMPT = "<s><SPECIAL_10>System\n\n<SPECIAL_11>User\n<image>\nDescribe.\n<SPECIAL_11>Assistant\n<think></think>"


@pytest.fixture
def use(model, processor, tmp_path):
    """Runs use_checkpoint.py, holds its results to this process's, and returns the folder that it saved."""
    inputs = processor(picture(0, 150, 70), PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=5)[0].tolist()
    inputs = processor(text="<video>?", videos=clip(0, 40, 30, 4), fps=1, return_tensors="pt")
    video_tokens = model.generate(**inputs, video_pruning_rate=0.75, max_new_tokens=5)[0].tolist()

    def run(source, route):
        saved = tmp_path / f"saved_{route}"
        run_python("-m", "support.use_checkpoint", source, route, saved, cwd=tmp_path)
        assert torch.load(saved / "results.pt") == {
            "tokens": [tokens] * 3,
            "video": video_tokens,
            "answer": processor.decode(tokens[-5:]),
            "packages": {"nemotron_h_vl" if route == "registered" else "transformers_modules"},
        }
        return saved

    return run


@pytest.fixture
def repo(published, tmp_path):
    """This repository's root files at a tiny size, with weights and a tokenizer beside them."""
    folder = tmp_path / "repo"
    shutil.copytree(PACKAGE, folder / "src" / "nemotron_h_vl")
    for file in (
        *ROOT.glob("*.py"),
        ROOT / "chat_template.jinja",
        *published.glob("token*"),
        *published.glob("model.*"),
    ):
        shutil.copy(file, folder)
    for name in ("config.json", "preprocessor_config.json"):
        tiny, ours = (json.loads((source / name).read_text()) for source in (published, ROOT))
        (folder / name).write_text(json.dumps(tiny | {"auto_map": ours["auto_map"]}))
    return folder


def test_a_local_folder_as_remote_code(use, repo):
    saved = use(repo, "remote")
    assert (saved / "nano_tiling.py").read_text() == (PACKAGE / "nano" / "tiling.py").read_text()


def test_a_repo_id_as_remote_code(use, repo, tmp_path):
    put_in_hub_cache(repo.iterdir(), tmp_path, "example/tiny")
    saved = use("example/tiny", "remote")
    assert (saved / "media_limits.py").read_text() == (PACKAGE / "media" / "limits.py").read_text()


def test_a_published_checkpoint_after_register_and_its_copy_without_the_package(use, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "published")
    shutil.copy(ROOT / "chat_template.jinja", folder)  # the published tokenizer has a template that gives this text
    saved = use(use(folder, "registered"), "remote")
    assert load_file(saved / "model.safetensors").keys() == load_file(published / "model.safetensors").keys()


@pytest.mark.parametrize("float32", [("norm_mean", "norm_std"), ("norm_mean", "norm_std", "A_log", ".D", "dt_bias")])
def test_every_tensor_of_a_bfloat16_checkpoint_loads_and_saves_bit_for_bit(tmp_path, float32):
    config = checkpoints.make_config()
    config.dtype = torch.bfloat16
    weights = {
        name: tensor + 1e-3 if name.endswith(float32) else tensor.bfloat16()
        for name, tensor in checkpoints.make_weights(config).items()
    }
    model = AutoModelForCausalLM.from_pretrained(checkpoints.write_published(tmp_path / "theirs", config, weights))
    model.save_pretrained(tmp_path / "ours")
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    torch.testing.assert_close(load_file(tmp_path / "ours" / "model.safetensors"), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["language_model.backbone.layers.2.mixer.A_log", "language_model.lm_head.weight", "mlp1.1.weight"]
)
def test_a_missing_tensor_is_refused_by_name(tmp_path, name):
    config = checkpoints.make_config()
    weights = checkpoints.make_weights(config)
    del weights[name]
    with pytest.raises(ValueError, match=rf"missing 1 tensor \({name}\)"):
        AutoModelForCausalLM.from_pretrained(checkpoints.write_published(tmp_path, config, weights))


def test_a_tensor_that_would_be_dropped_is_refused(tmp_path):
    config = checkpoints.make_config()
    weights = checkpoints.make_weights(config) | {
        "vision_model.radio_model.summary_idxs": torch.arange(3),
        "language_model.backbone.layers.1.mixer.up_proj.weight_scale_inv": torch.ones(1),
    }
    with pytest.raises(ValueError, match=r"no place for 1 tensor .*weight_scale.*quantised"):
        AutoModelForCausalLM.from_pretrained(checkpoints.write_published(tmp_path, config, weights))


@pytest.mark.parametrize(("in_file", "stops"), [(None, [2, 12]), (11, [11, 12]), ([2, 12], [2, 12])])
def test_the_published_end_of_turn_stops_generation_whatever_the_files_say(tmp_path, in_file, stops):
    config = checkpoints.make_config()
    config.img_context_token_id, config.eos_token_id = 131072, 2
    GenerationConfig(eos_token_id=in_file).save_pretrained(checkpoints.write_published(tmp_path, config))
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == stops


def test_options_reach_both_towers(published):
    model = AutoModelForCausalLM.from_pretrained(published, attn_implementation="eager", mamba_backend="torch")
    layers, blocks = model.language_model.backbone.layers, model.vision_model.radio_model.model.blocks
    assert layers[0].mixer.config.mamba_backend == "torch"
    assert (layers[3].mixer.config._attn_implementation, blocks[0].attn.config._attn_implementation) == ("eager",) * 2


def test_a_new_model_has_every_tensor_initialised():
    torch.use_deterministic_algorithms(True)  # fills torch.empty with NaN
    try:
        model = NemotronH_Nano_VL_V2(checkpoints.make_config())
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name, tensor in model.state_dict().items() if not tensor.isfinite().all()] == []
