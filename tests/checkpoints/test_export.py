import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import assert_close, checkpoints, picture, run_python
from support.modelopt_exports import make_export, settings, write
from transformers import AutoConfig, AutoModel, AutoProcessor

from nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.cli.main import main

USE = """
import sys, torch, transformers
sys.modules["nemotron_h_vl"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
processor = transformers.AutoProcessor.from_pretrained("out", trust_remote_code=True)
inputs = processor(text="<video>", videos=torch.load("video.pt"), return_tensors="pt")
torch.save(model(**inputs).logits, "logits.pt")
"""


def export(*args):
    return main(["export", *map(str, args)])


@pytest.fixture
def adapted(published, tmp_path, monkeypatch):
    """A model with an adapter, which is saved as `adapter`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # PEFT imports bitsandbytes, which asks it
    torch.manual_seed(0)
    lora = LoraConfig(
        target_modules=["in_proj", "out_proj", "q_proj"], modules_to_save=["mlp1"], init_lora_weights=False
    )
    model = get_peft_model(AutoModel.from_pretrained(published), lora).eval()
    model.mlp1.modules_to_save["default"][3].weight.data *= 2
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.slow
def test_an_export_runs_without_the_package_and_no_weights_were_loaded(published, tmp_path, monkeypatch):
    source = shutil.copytree(published, tmp_path / "source")
    (source / "LICENSE.txt").write_text("Terms.")
    with monkeypatch.context() as patch:
        patch.setattr(NemotronH_Nano_VL_V2, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
        assert export(source, tmp_path / "out", "--for-vllm") == 0
    for name in ("model.safetensors", "LICENSE.txt"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
    assert not any("the published code was run" in path.read_text() for path in (tmp_path / "out").glob("*.py"))

    torch.save(video := torch.rand(3, 3, 20, 20, generator=torch.Generator().manual_seed(0)), tmp_path / "video.pt")
    run_python("-c", USE, cwd=tmp_path)
    model, processor = (auto.from_pretrained(published, for_vllm=True) for auto in (AutoModel, AutoProcessor))
    want = model(**processor(text="<video>", videos=video, return_tensors="pt")).logits
    assert_close(torch.load(tmp_path / "logits.pt"), want)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_a_quantised_checkpoint_is_copied_faithfully(tmp_path, algorithm):
    (tensors, plain), declared = make_export(algorithm), {"quant_method": "modelopt", "quant_algo": algorithm}
    source, out = write(tmp_path / "source", tensors, declared, settings(algorithm), sharded=True), tmp_path / "out"
    assert export(source, out) == 0
    for path in (*source.glob("model*.safetensors*"), source / "hf_quant_config.json"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    assert json.loads((out / "config.json").read_text())["quantization_config"] == declared
    inputs = AutoProcessor.from_pretrained(out)(picture(0, 90, 40), "<image>?", return_tensors="pt")
    assert_close(AutoModel.from_pretrained(out)(**inputs).logits, plain(**inputs).logits)


def test_an_adapter_is_merged(published, adapted, processor, tmp_path):
    assert export(published, tmp_path / "out", "--adapter", tmp_path / "adapter") == 0
    inputs = processor(picture(0, 90, 40), "<image>?", return_tensors="pt")
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, adapted(**inputs).logits)
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == load_file(published / "model.safetensors").keys()


def test_a_processor_saved_with_the_adapter_is_the_one_exported(published, adapted, tmp_path):
    AutoProcessor.from_pretrained(published, for_vllm=True, max_num_tiles=3).save_pretrained(tmp_path / "adapter")
    assert export(published, tmp_path / "out", "--adapter", tmp_path / "adapter") == 0
    assert AutoProcessor.from_pretrained(tmp_path / "out").max_num_tiles == 3
    assert AutoConfig.from_pretrained(tmp_path / "out").vision_config.align_corners is False


@pytest.mark.parametrize("fault", ["missing", "extra", "shape", "nan", "quantised"])
def test_an_adapter_that_does_not_fit_is_refused(published, adapted, tmp_path, capsys, fault):
    tensors = load_file(file := tmp_path / "adapter" / "adapter_model.safetensors")
    name = next(name for name in tensors if "layers.0.mixer.in_proj.lora_B" in name)
    changes = {"missing": {}, "shape": {name: tensors[name][1:]}, "nan": {name: tensors[name] * torch.nan}}
    changes["extra"] = {name: tensors[name], name.replace("layers.0", "layers.90"): tensors[name].clone()}
    save_file({key: value for key, value in tensors.items() if key != name} | changes.get(fault, {}), file)
    source = write(tmp_path / "source", make_export("FP8")[0]) if fault == "quantised" else published
    assert export(source, tmp_path / "out", "--adapter", tmp_path / "adapter") == 1
    assert ("is quantised" if fault == "quantised" else "in_proj.lora_B") in capsys.readouterr().err
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    ("fault", "message"), [("tensor", "missing 1 tensor (mlp1.0.weight)"), ("cut", "may be incomplete")]
)
def test_incomplete_weights_are_refused(tmp_path, capsys, fault, message):
    weights = checkpoints.make_weights(config := checkpoints.make_config())
    del weights["mlp1.0.weight"]
    file = checkpoints.write_published(tmp_path / "source", config, weights) / "model.safetensors"
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    assert export(file.parent, tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("options", [[], ["--quantize=fp8"]])
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("language_model.backbone.layers.8.norm.weight", (64,), "no place for 1 tensor"),
        ("language_model.backbone.layers.0.mixer.D", (7,), "mixer.D has the shape [7]"),
        ("mlp1.3.weight", (128, 64), "mlp1.3.weight has the shape [128, 64]"),  # transposed
    ],
)
def test_tensors_that_loading_refuses_are_refused(tmp_path, capsys, name, shape, message, options):
    config = checkpoints.make_config()
    weights = checkpoints.make_weights(config) | {name: torch.ones(shape)}
    source = checkpoints.write_published(tmp_path / "source", config, weights)
    with pytest.raises((ValueError, RuntimeError)):
        AutoModel.from_pretrained(source)
    assert export(source, tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_tensor_that_loading_ignores_is_accepted(tmp_path):
    config = checkpoints.make_config()
    weights = checkpoints.make_weights(config) | {"vision_model.radio_model.summary_idxs": torch.arange(3)}
    assert export(checkpoints.write_published(tmp_path / "source", config, weights), tmp_path / "out") == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [("img_context_token_id", 7), ("video_context_token_id", 7), ("force_image_size", 128)],
)
def test_a_processor_of_another_model_is_refused(tmp_path, capsys, key, value):
    config = checkpoints.make_config()
    setattr(config, key, value)
    assert export(checkpoints.write_published(tmp_path / "source", config), tmp_path / "out") == 1
    assert f"({key}) is {value} in config.json" in capsys.readouterr().err


def test_weights_of_another_size_are_refused(tmp_path, capsys):
    weights = checkpoints.make_weights(config := checkpoints.make_config())
    config.projector_hidden_size += 1
    assert export(checkpoints.write_published(tmp_path / "source", config, weights), tmp_path / "out") == 1
    assert "mlp1.1.weight has the shape" in capsys.readouterr().err


@pytest.mark.parametrize(("saved", "exported"), [(0.7, 0), (0.3, 0.3)])
def test_for_vllm_keeps_a_pruning_rate_that_was_chosen(tmp_path, saved, exported):
    (config := checkpoints.make_config()).video_pruning_rate = saved
    assert export(checkpoints.write_published(tmp_path / "source", config), tmp_path / "out", "--for-vllm") == 0
    assert AutoConfig.from_pretrained(tmp_path / "out").video_pruning_rate == exported


def test_an_adapter_given_as_a_model_is_pointed_to_export(adapted, tmp_path, capsys):
    assert main(["ask", "What?", f"--model={tmp_path / 'adapter'}"]) == 1
    assert "--adapter" in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_what_vllm_would_compute_differently_is_named(tmp_path, capsys):
    config = checkpoints.make_config(time_step_limit=[0, 0.1])
    config.use_thumbnail = False
    assert export(checkpoints.write_published(tmp_path / "source", config), tmp_path / "out", "--for-vllm") == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [line.split()[2] for line in warnings] == ["vLLM", "time_step_limit", "use_thumbnail"]
