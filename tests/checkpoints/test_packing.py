"""`export --quantize`, against a search for each weight's nearest code."""

import json
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import assert_close, checkpoints, parse_checkpoints, picture
from support.modelopt_exports import make_export, quantize, write
from transformers import AutoModel

from nemotron_h_vl import LORA_TARGETS, demo
from nemotron_h_vl.checkpoints import adapters, shards
from nemotron_h_vl.checkpoints.adapters import Adapter
from nemotron_h_vl.checkpoints.loading import open_checkpoint
from nemotron_h_vl.cli.main import main


def export(*args):
    return main(["export", *map(str, args)])


def round_weights(model, algorithm):
    """In place. An attention layer's three inputs are rounded as one matrix."""
    for layer in model.language_model.backbone.layers:
        names = [name for name, _ in layer.mixer.named_children() if name.endswith("_proj")]
        for group in [names[:3], names[3:]] if "q_proj" in names else [[name] for name in names]:
            matrices = [layer.mixer.get_submodule(name).weight.data for name in group]
            _, rounded = quantize(torch.cat(matrices), algorithm)
            for matrix, part in zip(matrices, rounded.split([len(matrix) for matrix in matrices]), strict=True):
                matrix.copy_(part)
    return model


@pytest.mark.parametrize(("algorithm", "declared"), [("FP8", "W8A16_FP8"), ("NVFP4", "W4A16_NVFP4")])
def test_an_export_holds_the_rounded_weights(published, model, processor, tmp_path, monkeypatch, algorithm, declared):
    monkeypatch.setattr(shards, "SHARD_BYTES", 200_000)
    assert export(published, tmp_path, "--quantize", algorithm.lower()) == 0
    inputs = processor(picture(0, 90, 40), "<image>?", return_tensors="pt")
    assert_close(AutoModel.from_pretrained(tmp_path)(**inputs).logits, round_weights(model, algorithm)(**inputs).logits)

    files = sorted(tmp_path.glob("*.safetensors"))
    places = {name: file.name for file in files for name in load_file(file)}
    assert len(files) > 2
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"] == places
    assert sum(name.endswith(".weight_scale") for name in places) == 3 * 2 + 3 * 2 + 2 * 4
    assert {file.stat().st_mode for file in files} == {(tmp_path / "config.json").stat().st_mode}
    # Under the plain names, vLLM would look for the scales of activations.
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_algo"] == declared
    assert json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == declared


@pytest.mark.parametrize("algorithm", ["fp8", "nvfp4"])
def test_the_quantised_demo_still_answers(tmp_path, capsys, algorithm):
    assert export("demo", tmp_path, f"--quantize={algorithm}") == 0
    assert main(["ask", "What is in the picture?", str(demo.SCENE), f"--model={tmp_path}"]) == 0
    assert capsys.readouterr().out == "A red circle and a blue square.\n"


@pytest.fixture
def tuned(published, tmp_path):
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=LORA_TARGETS, init_lora_weights=False)
    model = get_peft_model(AutoModel.from_pretrained(published), lora)
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_an_adapter_is_merged_before_the_rounding(published, tuned, processor, tmp_path):
    assert export(published, tmp_path / "out", "--adapter", tmp_path / "adapter", "--quantize=nvfp4") == 0
    inputs = processor(picture(0, 90, 40), "<image>?", return_tensors="pt")
    wanted = round_weights(tuned.merge_and_unload(), "NVFP4")(**inputs).logits
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, wanted)


def test_merged_matrices_are_made_one_at_a_time_and_not_kept(published, tuned, tmp_path, monkeypatch):
    """A write to a mapped file's tensor would take memory for as long as any other tensor of the file is in use."""
    mapped = load_file(published / "model.safetensors")
    monkeypatch.setattr(adapters, "map_tensors", lambda _: dict(mapped))
    checkpoint = open_checkpoint(str(published))
    merged = []
    for name, tensor in Adapter(str(tmp_path / "adapter")).merge_into(checkpoint, checkpoint.fetch_weights()):
        assert all(storage() is None for storage in merged)
        if name.endswith("_proj.weight"):
            merged.append(weakref.ref(tensor.untyped_storage()))
    assert len(merged) == 20
    stored = load_file(published / "model.safetensors")
    assert all(torch.equal(mapped[name], stored[name]) for name in stored if "_proj" in name)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("quantised", "quantised already. Use the BF16 weights, or leave out --quantize nvfp4."),
        ("parse", "For Parse, leave out --quantize nvfp4."),
        ("width", "layers.1.mixer.down_proj.weight: NVFP4 needs a multiple of 16 columns, and the matrix has 24"),
        ("nan", "layers.3.mixer.k_proj.weight: A matrix that holds nan"),
    ],
)
def test_what_cannot_be_quantised_is_refused(tmp_path, capsys, fault, message):
    source = tmp_path / "source"
    if fault == "quantised":
        write(source, make_export("FP8")[0])
    elif fault == "parse":
        parse_checkpoints.write_published(source, parse_checkpoints.make_config())
    else:
        config = checkpoints.make_config(intermediate_size=24 if fault == "width" else 32)
        weights = checkpoints.make_weights(config)
        weights["language_model.backbone.layers.3.mixer.k_proj.weight"][5, 5] = torch.nan
        checkpoints.write_published(source, config, weights)
    assert export(source, tmp_path / "out", "--quantize=nvfp4") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
