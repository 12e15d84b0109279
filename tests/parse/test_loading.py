"""Parse's checkpoints: loading, saving, `export`, and the releases before 3.5."""

import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from support import assert_close, parse_checkpoints, picture
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoProcessor

import nemotron_h_vl
from nemotron_h_vl.cli.main import main


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return parse_checkpoints.write_published(tmp_path_factory.mktemp("parse"), parse_checkpoints.make_config())


@pytest.fixture(scope="module")
def inputs():
    processor = parse_checkpoints.make_processor()
    return processor(picture(0, 150, 70), processor.default_prompt, return_tensors="pt")


def test_a_folder_without_decoding_settings_gets_the_published_ones(published, tmp_path):
    shutil.copytree(published, tmp_path / "copy", ignore=shutil.ignore_patterns("generation_config.json"))
    settings = AutoModel.from_pretrained(tmp_path / "copy").generation_config
    assert (settings.max_new_tokens, settings.repetition_penalty) == (9000, 1.1)


def test_a_resized_vocabulary_is_saved_in_both_places(tmp_path):
    model = parse_checkpoints.make_model()
    model.resize_token_embeddings(3000, mean_resizing=False)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["vocab_size"], saved["decoder"]["vocab_size"]) == (3000, 3000)


def test_an_export_names_our_class_and_holds_none_of_the_published_code(published, tmp_path):
    exported = tmp_path / "exported"
    assert main(["export", str(published), str(exported)]) == 0
    assert json.loads((exported / "config.json").read_text())["architectures"] == ["RadioMBartPrefixForCausalLM"]
    assert not list(exported.glob("hf_nemotron*"))


def test_export_merges_an_adapter_and_has_no_switch_for_vllm(published, inputs, tmp_path, capsys):
    lora = LoraConfig(target_modules=["q_proj", "out_proj"], init_lora_weights=False)
    tuned = get_peft_model(AutoModel.from_pretrained(published), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    command = ["export", str(published), str(tmp_path / "merged"), f"--adapter={tmp_path / 'adapter'}"]
    assert main([*command, "--for-vllm"]) == 1
    assert "Parse behaves the same" in capsys.readouterr().err
    assert main(command) == 0
    assert_close(AutoModel.from_pretrained(tmp_path / "merged")(**inputs).logits, tuned(**inputs).logits)


def test_each_command_names_the_other_kind_of_checkpoint(published, capsys):
    assert main(["ask", "What?", f"--model={published}"]) == 1
    assert "not Nemotron Nano 2 VL" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["decoder.extra_heads.0.bias", "decoder.embed_tokens.weight", "encoder.conv2.weight"])
def test_a_missing_tensor_is_refused_by_name(tmp_path, name):
    config = parse_checkpoints.make_config()
    weights = parse_checkpoints.make_weights(config)
    del weights[name]
    with pytest.raises(ValueError, match=f"missing .*{name}"):
        AutoModel.from_pretrained(parse_checkpoints.write_published(tmp_path, config, weights))


def test_an_earlier_release_is_refused_and_the_way_out_works(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "earlier")
    for name, key in (("config", "legacy_causal_vision_prefix"), ("preprocessor_config", "navit_packing")):
        path = folder / f"{name}.json"
        settings = json.loads(path.read_text())
        del settings[key]
        path.write_text(json.dumps(settings))
    autos = (AutoConfig, AutoModel, AutoProcessor, AutoImageProcessor)
    for auto in autos:
        with pytest.raises(ValueError, match=r"before 3\.5.*cross-attention.*register\(parse=False\)"):
            auto.from_pretrained(folder, trust_remote_code=True)
    try:
        nemotron_h_vl.register(parse=False)
        for auto in autos:
            with pytest.raises(SystemExit, match="the published code was run"):
                auto.from_pretrained(folder, trust_remote_code=True)
    finally:
        nemotron_h_vl.register()


def test_the_alias():
    assert nemotron_h_vl.NemotronParseForConditionalGeneration is nemotron_h_vl.RadioMBartPrefixForCausalLM
