import pytest
import torch
from safetensors.torch import load_file
from support import checkpoints
from transformers import AutoModelForCausalLM, GenerationConfig

from nemotron_h_vl import NemotronH_Nano_VL_V2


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


def test_options_reach_the_language_model_and_the_vision_encoder(published):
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
