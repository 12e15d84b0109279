"""Exports with NVFP4 experts beside FP8 matrices, against a plain model with the decoded weights."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import assert_close, assert_relatively_close, omni_checkpoints, text_checkpoints, text_ids
from support.decoding import logits_of
from support.modelopt_exports import make_mixed_export, pack_as_nano_omni

from nemotron_h_vl import NemotronH_Nano_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3, NemotronHForCausalLM
from nemotron_h_vl.checkpoints.packing import describe, projections
from nemotron_h_vl.cli.main import main

SIZES = text_checkpoints.WITH_DRAFT_HEAD
MIXER = "backbone.layers.1.mixer"


@pytest.fixture
def export():
    return make_mixed_export(SIZES)


def write(folder, tensors, settings, place="beside"):
    in_config = {"quantization_config": settings["quantization"] | {"quant_method": "modelopt"}}
    text_checkpoints.write_published(folder, SIZES | (in_config if place == "in_config" else {}), tensors)
    if place == "beside":
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def as_bytes(tensors):
    return {
        name: (tensor.dtype, tensor.flatten().view(torch.uint8).numpy().tobytes()) for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("place", ["in_config", "beside"])
def test_it_loads_packed_and_saves_as_it_came(tmp_path, export, place):
    tensors, settings, plain = export
    model = NemotronHForCausalLM.from_pretrained(write(tmp_path, tensors, settings, place))
    mixer = model.get_submodule(MIXER)
    assert (mixer.experts[0].up_proj.format, mixer.shared_experts.up_proj.format) == ("NVFP4", "FP8")
    for inputs in ({"input_ids": text_ids(1, 20)}, {"input_ids": text_ids(2, 9)}):
        assert_close(logits_of(model, inputs, 3), logits_of(plain, inputs, 3))

    model.save_pretrained(saved := tmp_path / "saved")
    assert as_bytes(load_file(saved / "model.safetensors")) == as_bytes(tensors)
    description = "hf_quant_config.json" if place == "beside" else "config.json"
    assert "MIXED_PRECISION" in (saved / description).read_text()


def test_ask_answers_from_an_export_of_nano_omni(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    config = omni_checkpoints.nano_omni_config()
    plain = NemotronH_Nano_Omni_Reasoning_V3.from_pretrained(
        omni_checkpoints.write_published(tmp_path / "plain", config)
    )
    tensors, settings = pack_as_nano_omni(plain)
    save_file(plain.state_dict(), tmp_path / "plain" / "model.safetensors")
    shutil.copytree(tmp_path / "plain", packed := tmp_path / "packed")
    save_file(tensors, packed / "model.safetensors")
    (packed / "hf_quant_config.json").write_text(json.dumps(settings))
    answers = []
    for folder in (packed, tmp_path / "plain"):
        assert main(["ask", "What? /no_think", "--model", str(folder), "--max-new-tokens=6"]) == 0
        answers.append(capsys.readouterr())
    assert answers[0].out == answers[1].out != "\n"


def test_our_own_export_leaves_the_draft_head_whole():
    with torch.device("meta"):
        model = NemotronH_Omni_Reasoning_V3(
            NemotronH_Omni_Reasoning_V3.config_class(**omni_checkpoints.super_vl_config())
        )
    assert {name.split(".")[1] for name in projections(model)} == {"backbone"}
    assert "language_model.mtp*" in describe("FP8", model)[0]["ignore"]


def test_adapters_on_packed_experts_get_the_gradients_of_plain_ones(tmp_path, export):
    tensors, settings, plain = export
    ids, gradients = text_ids(1, 3), []  # so few that some experts get no token
    for base in (NemotronHForCausalLM.from_pretrained(write(tmp_path, tensors, settings)), plain):
        model = get_peft_model(base, LoraConfig(target_modules=["up_proj"])).train()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        torch.manual_seed(0)
        for weight in trained:
            torch.nn.init.normal_(weight, std=0.1)
        model(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))
    assert_relatively_close(*gradients)


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"quant_algo": "W4A16_AWQ"}, "in_proj is quantised with W4A16_AWQ"), ("FP8", "must map each layer's name")],
)
def test_a_layer_in_another_format_is_named(tmp_path, export, entry, message):
    tensors, settings, _ = export
    settings["quantization"]["quantized_layers"]["backbone.layers.0.mixer.in_proj"] = entry
    with pytest.raises(ValueError, match=message):
        NemotronHForCausalLM.from_pretrained(write(tmp_path, tensors, settings))
