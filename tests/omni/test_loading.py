"""Loading, saving and exporting, and what is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, assert_close, omni_checkpoints, picture, run_python
from support.omni_checkpoints import make_weights, nano_omni_config, sound, super_vl_config
from transformers import AutoConfig, AutoModel, AutoProcessor

from nemotron_h_vl import (
    NemotronH_Nano_Omni_Reasoning_V3,
    NemotronH_Nano_Omni_Reasoning_V3_Config,
    NemotronH_Omni_Reasoning_V3,
    NemotronH_Omni_Reasoning_V3_Config,
    register,
)
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.hf.flat_modules import flatten
from nemotron_h_vl.hf.private import unregister
from nemotron_h_vl.multimodal.configuration_multimodal import MODEL_AUTO_CLASSES

PROBE = """
import sys, json, numpy, transformers as T
sys.modules["nemotron_h_vl"] = None
for folder in sys.argv[1:]:
    model = T.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
    processor = T.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    inputs = processor(text="<image>a", images=numpy.full((30, 50, 3), 90, "uint8"), return_tensors="pt")
    print(json.dumps([type(model).__module__, model(**inputs).logits[0, -1].tolist()]))
"""


def last_logits(folder):
    inputs = AutoProcessor.from_pretrained(folder)(picture(0, 90, 50), "<image>a", return_tensors="pt")
    return AutoModel.from_pretrained(folder)(**inputs).logits[0, -1]


def assert_same_tensors(folder, original):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, original)), rtol=0, atol=0)


def test_saving_keeps_every_tensor_and_the_results(model, processor, published, tmp_path):
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, published)
    assert_close(last_logits(tmp_path), last_logits(published), 0)
    assert AutoProcessor.from_pretrained(tmp_path).video_target_num_patches == 24
    assert (tmp_path / "chat_template.jinja").read_text() == omni_checkpoints.TEMPLATE


def test_saving_super_vl_keeps_its_draft_head(super_vl, tmp_path):
    AutoModel.from_pretrained(super_vl).save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, super_vl)
    assert "language_model.mtp.layers.0.eh_proj.weight" in load_file(tmp_path / "model.safetensors")
    assert json.loads((tmp_path / "config.json").read_text())["sound_config"] is None


@pytest.mark.slow
def test_exports_and_the_checkout_load_with_nothing_of_ours_installed(published, super_vl, tmp_path):
    folders = [tmp_path / "omni", tmp_path / "super", tmp_path / "checkout"]
    main(["export", str(published), str(folders[0])])
    main(["export", str(super_vl), str(folders[1])])
    assert not list(folders[0].glob("nano_*.py"))
    folders[2].mkdir()
    for path in [*ROOT.glob("*.py"), ROOT / "src", *folders[0].glob("*.[js]*")]:
        (folders[2] / path.name).symlink_to(path)

    lines = run_python("-c", PROBE, *folders, cwd=tmp_path).stdout.splitlines()
    for line, source in zip(lines, (published, super_vl, published), strict=True):
        module, logits = json.loads(line)
        assert module.startswith("transformers_modules.")
        grey = torch.full((30, 50, 3), 90, dtype=torch.uint8)
        inputs = AutoProcessor.from_pretrained(source)(grey, "<image>a", return_tensors="pt")
        assert_close(torch.tensor(logits), AutoModel.from_pretrained(source)(**inputs).logits[0, -1])


@pytest.mark.parametrize(
    "entry", ["nano.modeling_nemotron_h_vl", "nano.image_processing", "parse.modeling_nemotron_parse"]
)
def test_other_models_carry_none_of_this_code(entry):
    files = flatten(ROOT / "src" / "nemotron_h_vl", [entry])
    assert [name for name in files if "omni" in name or "sound" in name] == []


def test_super_vl_replaces_a_class_of_transformers_only_when_asked(super_folder, request):
    unregister(NemotronH_Omni_Reasoning_V3_Config, MODEL_AUTO_CLASSES)  # as a command may have left it
    register()
    if "nemotron_h_omni" in transformers.CONFIG_MAPPING:
        assert type(AutoConfig.from_pretrained(super_folder)).__module__.startswith("transformers.")
    assert NemotronH_Omni_Reasoning_V3.from_pretrained(super_folder).config.llm_config.moe_latent_size == 32
    request.getfixturevalue("super_vl")
    assert type(AutoConfig.from_pretrained(super_folder)) is NemotronH_Omni_Reasoning_V3_Config


def test_super_vls_encoder_is_also_described_in_the_terms_that_vllm_reads():
    args = NemotronH_Omni_Reasoning_V3_Config().to_dict()["vision_config"]["args"]
    assert (args["model"], args["min_num_patches"], args["max_num_patches"]) == ("vit_huge_patch16_224", 1024, 13312)
    assert (len({teacher["name"] for teacher in args["teachers"]}), args["cpe_num_registers"]) == (3, 7)


def test_the_names_that_transformers_saves_are_read():
    saved = nano_omni_config()
    renamed = {"llm_config": "text_config", "sound_config": "audio_config", "sound_context_token_id": "audio_token_id"}
    saved = {renamed.get(key, key): value for key, value in saved.items()} | {"audio_token_id": 30}
    config = NemotronH_Omni_Reasoning_V3_Config.from_dict(saved)
    assert (config.llm_config.hidden_size, config.sound_config.hidden_size, config.sound_context_token_id) == (
        64,
        32,
        30,
    )


@pytest.mark.parametrize(
    "name",
    [
        "sound_encoder.encoder.layers.1.conv.norm.running_var",
        "vision_model.radio_model.model.patch_generator.video_embedder.weight",
        "language_model.backbone.layers.1.mixer.experts.7.up_proj.weight",
    ],
)
def test_a_missing_tensor_is_named(name, tmp_path):
    config = nano_omni_config()
    weights = make_weights(config)
    del weights[name]
    with pytest.raises(ValueError, match=f"missing 1 tensor .{name}"):
        AutoModel.from_pretrained(omni_checkpoints.write_published(tmp_path, config, weights))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (nano_omni_config(), "vision_projector.vision_final_layernorm.weight"),
        (nano_omni_config(), "language_model.mtp.layers.0.enorm.weight"),
        (super_vl_config(), "sound_projection.norm.weight"),
    ],
)
def test_an_extra_tensor_is_named(config, name, tmp_path):
    weights = make_weights(config) | {name: sound(0, 32)}
    model_class = NemotronH_Nano_Omni_Reasoning_V3 if config["sound_config"] else NemotronH_Omni_Reasoning_V3
    with pytest.raises(ValueError, match=f"no place for 1 tensor .{name}"):
        model_class.from_pretrained(omni_checkpoints.write_published(tmp_path, config, weights))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("llm_config", {"hybrid_override_pattern": None, "layers_block_type": ["mamba", "lstm"]}, "lstm"),
        ("sound_config", {"num_mel_bins": 80}, "num_mel_bins is 80"),
        ("vision_config", {"video_temporal_patch_size": 4}, "video_temporal_patch_size is 4"),
    ],
)
def test_a_config_of_another_design_is_refused(part, change, message):
    saved = nano_omni_config()
    saved[part] |= change
    with pytest.raises(ValueError, match=message):
        NemotronH_Nano_Omni_Reasoning_V3_Config.from_dict(saved)


def test_a_model_without_a_sound_encoder_says_so(super_vl, processor):
    request = {"text": "<so_embedding>", "audio": sound(0, 2000), "return_tensors": "pt"}
    deaf = AutoProcessor.from_pretrained(super_vl)
    for options in (request, {"text": "a", "use_audio_in_video": True}):
        with pytest.raises(ValueError, match="takes no audio"):
            deaf(**options)
    with pytest.raises(ValueError, match="has no sound encoder"):
        AutoModel.from_pretrained(super_vl).generate(**processor(**request))


def test_bfloat16_stays_close_and_an_answer_ends_with_the_turn(published, model, processor):
    narrow = AutoModel.from_pretrained(published, dtype=torch.bfloat16, attn_implementation="eager")
    heard = processor(audio=sound(0, 9000))
    seen = processor(picture(0, 90, 50))
    assert_close(narrow.extract_audio_feature(**heard), model.extract_audio_feature(**heard), 0.15)
    assert_close(narrow.extract_feature(**seen), model.extract_feature(**seen), 0.15)
    assert 11 in torch.tensor(narrow.generation_config.eos_token_id).flatten()
