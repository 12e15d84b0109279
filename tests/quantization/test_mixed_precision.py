"""Exports with NVFP4 experts beside FP8 matrices, against a plain model with the decoded weights."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import assert_close, assert_relatively_close, text_checkpoints, text_ids
from support.decoding import logits_of
from support.modelopt_exports import make_mixed_export

from nemotron_h_vl import NemotronHForCausalLM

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
