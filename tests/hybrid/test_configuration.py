"""The ways in which a config gives its layers, and what is refused."""

import json

import pytest
from support import published_file, text_checkpoints

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig

EXPERTS = {name: value for name, value in text_checkpoints.EXPERTS.items() if name != "hybrid_override_pattern"}


@pytest.mark.parametrize(
    "layers",
    [
        {"hybrid_override_pattern": "ME*-"},
        {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
        {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4},
        {"layer_types": ["linear_attention", "moe", "full_attention", "mlp"], "hybrid_override_pattern": "ME*-"},
    ],
)
def test_each_way_to_give_the_layers_survives_saving(layers):
    config = NemotronHConfig.from_dict(json.loads(NemotronHConfig(**EXPERTS, **layers).to_json_string()))
    assert config.hybrid_override_pattern == "ME*-"
    assert config.layers_block_type == ["mamba", "moe", "attention", "mlp"]
    assert (config.num_hidden_layers, config.n_routed_experts) == (4, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "neither hybrid_override_pattern nor layers_block_type"),
        ({"layers_block_type": ["mamba", "conv"]}, "layers_block_type has the layer type 'conv'"),
        ({"layers_block_type": "ME"}, "must be a list"),
        ({"hybrid_override_pattern": "MX"}, "'MX'"),
        ({"hybrid_override_pattern": "ME", "layers_block_type": ["moe", "mamba"]}, "gives the layers ME, but"),
        ({"layers_block_type": ["moe"], "num_hidden_layers": 2}, "num_hidden_layers"),
        ({"hybrid_override_pattern": "E", "moe_intermediate_size": 0}, "positive moe_intermediate_size"),
        ({"hybrid_override_pattern": "E", "num_experts_per_tok": 9}, "9, exceeds n_routed_experts, 8"),
        ({"hybrid_override_pattern": "E", "n_group": 2}, "n_group is 2"),
        ({"hybrid_override_pattern": "E", "num_nextn_predict_layers": 2}, "num_nextn_predict_layers is 2"),
    ],
)
def test_layers_that_cannot_be_built_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NemotronHConfig(**EXPERTS | options)


def test_a_config_with_experts_saves_the_keys_that_vllm_reads():
    saved = NemotronHConfig(**text_checkpoints.EXPERTS).to_diff_dict()
    assert [saved[key] for key in ("n_group", "topk_group", "n_shared_experts", "norm_topk_prob")] == [1, 1, 1, True]


def test_a_dense_config_saves_no_keys_of_experts_or_drafts():
    assert not [key for key in NemotronHConfig().to_dict() if "expert" in key or key.startswith(("moe_", "mtp_"))]


@pytest.mark.parametrize(
    ("name", "counts"),
    [("3-nano", [23, 23, 6]), ("3-super", [40, 40, 8]), ("3.5-lightning", [23, 23, 6])],
)
def test_the_published_text_configs(name, counts):
    config = NemotronHConfig.from_json_file(published_file(f"nemotron-{name}.config.json", "nemotron-text"))
    assert [config.hybrid_override_pattern.count(kind) for kind in "ME*"] == counts
