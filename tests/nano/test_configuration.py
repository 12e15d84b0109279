import json
import math
import runpy

import pytest
import torch
from support import ROOT, checkpoints, published_file
from transformers import AutoConfig, GenerationConfig

from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronH_Nano_VL_V2_Config


def shapes_of(config):
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in NemotronH_Nano_VL_V2(config).state_dict().items()}


def test_the_root_config_gives_the_published_tensors():
    config = AutoConfig.from_pretrained(ROOT)
    shapes = shapes_of(config)
    assert shapes == {name: shape for name, shape, _ in checkpoints.tensor_recipes(config)}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (761, 13_181_860_358)


def test_the_published_config_gives_the_published_tensor_list():
    rows = [line.split("\t") for line in published_file("tensors.tsv").read_text().splitlines()[1:]]
    want = {name: tuple(json.loads(shape)) for name, shape, _ in rows}
    assert shapes_of(AutoConfig.from_pretrained(published_file("config.json").parent)) == want
    assert shapes_of(AutoConfig.from_pretrained(ROOT)) == want


def test_the_defaults_equal_the_published_values():
    published, ours = json.loads(published_file("config.json").read_text()), AutoConfig.from_pretrained(ROOT).to_dict()
    for theirs, mine in ((published, ours), (published["llm_config"], ours["llm_config"])):
        for key in theirs.keys() & mine.keys() - {"auto_map", "architectures", "llm_config", "vision_config"}:
            assert mine[key] == theirs[key], key


def test_the_root_json_files_are_what_the_classes_write(tmp_path):
    runpy.run_path(str(ROOT / "scripts" / "write_repo_files.py"))["write"](tmp_path)
    for reader in (AutoConfig, GenerationConfig):
        written, committed = (reader.from_pretrained(folder).to_dict() for folder in (tmp_path, ROOT))
        assert written | {"_name_or_path": ""} == committed | {"_name_or_path": ""}
    written, committed = (json.loads((folder / "preprocessor_config.json").read_text()) for folder in (tmp_path, ROOT))
    assert written == committed


def test_saving_keeps_unknown_keys_and_names_only_our_code(tmp_path):
    config = NemotronH_Nano_VL_V2_Config(
        novel=1,
        mamba_backend="torch",
        auto_map={"AutoModel": "modeling.NemotronH_Nano_VL_V2"},
        llm_config={"novel": 2, "auto_map": {"AutoConfig": "another/repo--code.Config"}},
        vision_config={"novel": 3, "args": {"model": "vit_base_patch16_224", "novel": 4}},
    )
    config.save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    vision = loaded.vision_config
    assert (loaded.novel, loaded.llm_config.novel, vision.novel, vision.args["novel"]) == (1, 2, 3, 4)
    assert loaded.llm_config.time_step_limit == [0, math.inf]
    assert loaded.auto_map["AutoModel"] == "modeling_nemotron_h_vl.NemotronH_Nano_VL_V2"
    assert "another/repo" not in (tmp_path / "config.json").read_text()
    assert (config.llm_config.mamba_backend, loaded.mamba_backend) == ("torch", "auto")


def test_text_config_is_the_language_config_and_its_pattern_can_be_assigned():
    config = NemotronH_Nano_VL_V2_Config(text_config={"attention_head_dim": 64})
    assert config.text_config is config.llm_config is config.get_text_config()
    config.text_config.hybrid_override_pattern = "M*"
    assert (config.llm_config.num_hidden_layers, config.llm_config.head_dim) == (2, 64)


@pytest.mark.parametrize(
    ("size", "width", "depth", "mlp_width"),
    [("small", 384, 12, 1536), ("base", 768, 12, 3072), ("large", 1024, 24, 4096), ("so400m", 1152, 27, 4304)],
)
def test_the_vision_encoder_follows_its_vit_name(size, width, depth, mlp_width):
    vision = {"args": {"model": f"vit_{size}_patch16_224"}}
    shapes = shapes_of(NemotronH_Nano_VL_V2_Config(llm_config=checkpoints.LANGUAGE, vision_config=vision))
    assert [shape for name, shape in shapes.items() if name.endswith("fc1.weight")] == [(mlp_width, width)] * depth
    assert shapes["vision_model.radio_model.model.patch_generator.cls_token.token"] == (1, width)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vision_config": {"args": {"model": "vit_giant"}}}, "'vit_giant'.*vit_small_patch16_224.*vit_huge"),
        ({"vision_config": {"args": {"model": "vit_huge_patch16_224", "min_num_patches": 1024}}}, "Omni"),
        ({"llm_config": {"n_routed_experts": 128, "hybrid_override_pattern": "ME*"}}, "Omni"),
        ({"sound_config": {}}, "Omni"),
        ({"llm_config": {"hybrid_override_pattern": "MX"}}, "'MX'"),
        ({"llm_config": {"num_hidden_layers": 3}}, "is 3, but .* 62 layers"),
        ({"llm_config": {"n_groups": 5}}, "128, is not a multiple of n_groups, 5"),
        ({"llm_config": {"sliding_window": 64}}, "sliding_window"),
        ({"mamba_backend": "triton"}, "'auto', 'cuda', 'torch'"),
        ({"vit_hidden_size": 64}, "64, but vision_config has 1280"),
        ({"force_image_size": 500}, "500 pixels"),
    ],
)
def test_a_config_that_cannot_be_built_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NemotronH_Nano_VL_V2_Config(**options)
