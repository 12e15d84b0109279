"""Tower, pixel shuffle and projector."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import assert_close, checkpoints, picture


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("size", [(64, 64), (48, 96)])
def test_vision_encoder_equals_transformers_radio(tmp_path, attention, size):
    encoder = checkpoints.make_model(checkpoints.TINY_TOWER | {"align_corners": False}).vision_model
    encoder.set_attn_implementation(attention)
    save_file(encoder.state_dict() | {"radio_model.summary_idxs": torch.arange(3)}, tmp_path / "model.safetensors")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1.5}
    config = transformers.RadioConfig(
        **sizes, max_img_size=160, num_cls_tokens=4, num_registers=4, summary_idxs=[0, 1, 2]
    )
    peer = transformers.RadioModel.from_pretrained(tmp_path, config=config)
    peer.make_preprocessor_external()
    pixels = torch.randn(2, 3, *size)
    got, want = encoder(pixels), peer(pixels)
    assert_close(got.features, want.features)
    assert_close(got.summary, want.summary)


@torch.no_grad()
@pytest.mark.parametrize(
    ("setting", "source"), [({}, np.arange(4) * 9 / 3), ({"align_corners": False}, np.arange(4) * 2.5 + 0.75)]
)
def test_positions_are_read_with_aligned_corners_unless_the_config_says_otherwise(setting, source):
    generator = checkpoints.make_model(checkpoints.TINY_TOWER | setting).vision_model.radio_model.model.patch_generator
    generator.pos_embed[0, :, :2] = torch.cartesian_prod(torch.arange(10.0), torch.arange(10.0))
    coordinates = generator(torch.zeros(1, 3, 64, 64))[0, 8:, :2]
    assert_close(coordinates, torch.cartesian_prod(torch.tensor(source), torch.tensor(source)))


@torch.no_grad()
@pytest.mark.parametrize(
    ("version", "corners"), [("v2", [(0, 0), (0, 2), (2, 0), (2, 2)]), ("v1", [(0, 0), (2, 0), (0, 2), (2, 2)])]
)
def test_pixel_shuffle_joins_squares_of_patches(model, version, corners):
    model.config.ps_version, pixels = version, torch.randn(1, 3, 64, 64)
    grid = model.vision_model(pixels).features.view(4, 4, -1)
    merged = [torch.cat([grid[y, x], grid[y, x + 1], grid[y + 1, x], grid[y + 1, x + 1]]) for y, x in corners]
    assert_close(model.extract_feature(pixels)[0], model.mlp1(torch.stack(merged)))


@torch.no_grad()
def test_tiles_go_through_the_vision_encoder_in_groups(model):
    pixels, sizes = torch.randn(5, 3, 64, 64), []
    want = model.extract_feature(pixels)
    model.tiles_per_call = 2
    model.vision_model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_close(model.extract_feature(pixels), want)
    assert sizes == [2, 2, 1]


@torch.no_grad()
def test_base_model_is_the_model_without_its_head(model, processor):
    names = list(model.state_dict())
    inputs = processor([picture(0, 90, 40)], ["a <image> b", "c"], padding_side="right", return_tensors="pt")
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    assert_close(model.get_output_embeddings()(hidden), model(**inputs).logits)
    assert list(model.state_dict()) == names


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_ids_and_pixels_that_do_not_match_are_refused_with_both_numbers(model, processor, method):
    inputs, call = processor(picture(0, 128, 64), "<image>", return_tensors="pt"), getattr(model, method)
    with pytest.raises(ValueError, match=r"12 image tokens, but the 2 tiles .* fill 8"):
        call(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values[:2])
    with pytest.raises(ValueError, match="12 image tokens, but the 0 tiles"):
        call(input_ids=inputs.input_ids)
    with pytest.raises(ValueError, match="adds up to 4 tiles, but pixel_values has 3"):
        call(**inputs | {"num_patches": torch.tensor([4])})
    with pytest.raises(ValueError, match=r"\(tiles, 3, 64, 64\).*\(3, 3, 32, 64\)"):
        call(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values[:, :, :32])
