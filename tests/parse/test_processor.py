"""Parse's processor, against the published sizes and a plain NumPy reading of the recipe."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_close, data_url, encoded, parse_checkpoints, picture, says
from transformers import AutoProcessor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl import NemotronParseImageProcessor
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

PAGE, PROMPT_IDS = picture(0, 150, 70), [2, 0, 264, 268, 261, 269]


@pytest.fixture(scope="module")
def processor():
    return parse_checkpoints.make_processor()


def assert_same(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "content", "padded", "rows"),
    [
        ((1275, 1650), (1275, 1650), (1280, 1664), 2081),
        ((1200, 1617), (1200, 1617), (1216, 1632), 1939),
        ((1654, 2339), (1448, 2048), (1472, 2048), 2945),
        ((4000, 3000), (1664, 1248), (1664, 1248), 2029),
        ((5000, 2), (1664, 1), (1664, 16), 27),
        ((1, 5000), (1, 2048), (64, 2048), 129),
    ],
)
def test_sizes_on_the_published_canvas(source, content, padded, rows):
    output = NemotronParseImageProcessor()(Image.new("L", source))
    assert (output.content_sizes, output.image_sizes) == ([list(content[::-1])], [list(padded[::-1])])
    assert output.pixel_values.shape == (4 * (rows - 1), 768)


@pytest.mark.parametrize("seed", range(8))
def test_every_patch_is_the_page_padded_with_white(processor, seed):
    page = picture(seed, *np.random.RandomState(seed).randint(1, 400, 2))
    output = processor(page, return_tensors="pt")
    (height, width), canvas = output.content_sizes[0].tolist(), np.ones((*output.image_sizes[0].tolist(), 3))
    assert abs(width - page.width * min(1, 256 / page.height, 192 / page.width)) <= 1
    canvas[:height, :width] = np.array(page.resize((width, height), Image.Resampling.BILINEAR)) / 255
    normal = ((canvas - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).transpose(2, 0, 1)
    corners = [(y, x) for y in range(0, canvas.shape[0], 16) for x in range(0, canvas.shape[1], 16)]
    patches = np.stack([normal[:, y : y + 16, x : x + 16].ravel() for y, x in corners])
    assert_close(output.pixel_values, torch.from_numpy(patches), 1e-5)
    padded = Image.fromarray((canvas * 255).round().astype(np.uint8))
    assert_same(processor(padded, content_hw=(height, width), return_tensors="pt"), output)


def test_a_page_as_people_save_it_equals_the_clean_one(processor, tmp_path):
    clean = Image.fromarray(np.where(np.array(PAGE)[..., :1] > 128, 255, np.array(PAGE)).astype(np.uint8))
    clear = Image.fromarray(np.dstack([PAGE, np.where(np.array(PAGE)[..., 0] > 128, 0, 255).astype(np.uint8)]))
    (exif := Image.Exif())[274] = 6
    clean.rotate(90, expand=True).save(turned := tmp_path / "turned.png", exif=exif)
    floats = torch.tensor(np.array(clean) / 255).permute(2, 0, 1)
    for source in (clear, turned, str(turned), encoded(clean), data_url(encoded(clear)), np.array(clean), floats):
        assert_same(processor(source, return_tensors="pt"), processor(clean, return_tensors="pt"))


def test_prompts_get_no_added_tokens_and_one_serves_every_page(processor):
    assert processor([PAGE, PAGE], DEFAULT_PROMPT).input_ids == [PROMPT_IDS] * 2
    assert processor(PAGE, f"<pad>{DEFAULT_PROMPT}").input_ids == [PROMPT_IDS]
    assert list(processor(images=[PAGE])) == ["pixel_values", "image_sizes", "content_sizes"]


@pytest.mark.parametrize("task", [[], [DEFAULT_PROMPT]])
@pytest.mark.parametrize(
    "part", [{"type": "image", "image": PAGE}, {"type": "image_url", "image_url": {"url": data_url(encoded(PAGE))}}]
)
def test_the_chat_template(processor, task, part):
    chat = [says("user", *task, part)]
    assert processor.apply_chat_template(chat, add_generation_prompt=True) == f"<pad>{DEFAULT_PROMPT}"
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    assert_same(inputs, processor(PAGE, DEFAULT_PROMPT, return_tensors="pt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": [PAGE] * 2, "text": ["a"] * 3}, "3 prompt.* and 2 page"),
        ({}, "0 pages"),
        ({"images": PAGE, "max_num_tiles": 2}, "Unknown option: max_num_tiles"),
        ({"images": PAGE, "do_normalize": False}, "Unknown option"),
        ({"images": PAGE, "videos": [PAGE]}, "no video"),
        ({"images": PAGE, "max_image_pixels": 100}, "Raise max_image_pixels"),
        ({"images": PAGE, "content_hw": (70, 150)}, "multiples of 16 and 64"),
        ({"images": b"no image"}, "not an image"),
    ],
)
def test_wrong_input_is_named(processor, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        processor(**arguments)


def test_settings_given_at_loading_are_used_and_saved(processor, tmp_path):
    processor.save_pretrained(tmp_path / "first")
    changed = AutoProcessor.from_pretrained(tmp_path / "first", final_size=(32, 64), max_image_pixels=20_000)
    changed.save_pretrained(tmp_path / "second")
    again = AutoProcessor.from_pretrained(tmp_path / "second")
    assert again(PAGE).content_sizes == [[29, 64]]
    with pytest.raises(ValueError, match="limit is 20,000"):
        again(picture(0, 200, 200))
    with pytest.raises(TypeError, match="Unknown option: max_num_tiles"):
        AutoProcessor.from_pretrained(tmp_path / "first", max_num_tiles=3)
