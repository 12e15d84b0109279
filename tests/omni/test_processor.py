"""Sizes, the text that media become, options and limits."""

import base64
import random

import pytest
import torch
from support import assert_close, chat_inputs, clip, picture, says
from support.omni_checkpoints import sound
from support.sound_samples import tone, write_sound
from transformers import AutoProcessor

from nemotron_h_vl.omni.grids import frame_grid, image_grid


def text_of(processor, inputs):
    """With each run of placeholders as its length."""
    tokens, counts = torch.as_tensor(inputs["input_ids"][0]).unique_consecutive(return_counts=True)
    placeholders = (processor.image_token_id, processor.audio_token_id)
    runs = zip(tokens.tolist(), counts.tolist(), strict=True)
    return "".join(
        f"[{count}]" if token in placeholders else processor.decode([token] * count) for token, count in runs
    )


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((224, 224), (32, 32)),
        ((640, 480), (30, 40)),
        ((1920, 1080), (68, 120)),
        ((2480, 3508), (136, 96)),
        ((528, 512), (32, 34)),
    ],
)
def test_an_image_gets_the_published_grid(size, grid):
    assert image_grid(*size, 16, 1024, 13312) == grid


def test_any_shape_gets_even_sides_within_the_budget():
    assert frame_grid(1920, 1080, 1024, keeps_shape=True) == (24, 42)
    assert frame_grid(1920, 1080, 1024, keeps_shape=False) == (32, 32)
    rng = random.Random(0)
    for _ in range(3000):
        width, height = (int(2 ** rng.uniform(0, 24)) for _ in range(2))
        most = rng.choice([4, 100, 1024, 13312])
        image = image_grid(width, height, 16, 1024, most)
        frame = frame_grid(width, height, most, keeps_shape=True)
        assert all(side >= 2 and side % 2 == 0 for side in (*image, *frame))
        assert image.patches <= 2 * most  # a side of one patch is doubled
        assert frame.patches >= most // 4


def test_the_text_of_each_kind(processor):
    media = {"images": picture(0, 90, 60), "videos": clip(0, 96, 54, 3), "audio": sound(0, 32_000)}
    assert text_of(processor, processor(text="<video>|<so_embedding>|<image>", **media, fps=2)) == (
        "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.50 seconds: <img>[6]</img>\n"
        "Frame 3 sampled at 1.00 seconds: <img>[6]</img>|<so_start>[25]<so_end>|<img>[6]</img>"
    )
    assert processor.count_image_tokens(90, 60) == 6
    assert text_of(processor, processor(text="<video>", videos=clip(0, 96, 54, 2))).startswith("Frame 1 and frame 2: <")


def test_frame_times_are_exact_unless_vllms_are_asked_for(published, processor):
    request = {
        "text": "<video>",
        "videos": clip(0, 32, 32, 2),
        "video_metadata": {"fps": 60, "frames_indices": [0, 600]},
    }
    assert "10.00 seconds" in text_of(processor, processor(**request))
    assert "9.60 seconds" in text_of(processor, AutoProcessor.from_pretrained(published, for_vllm=True)(**request))


def test_a_videos_own_sound_follows_it(processor, tmp_path):
    movie = write_sound(tmp_path / "a.mkv", [tone(440, 2)], 16_000, clip(0, 96, 54, 4))
    other = sound(0, 5000)
    want = processor(text="<so_embedding><video><so_embedding>a", videos=movie, audio=[other, movie])
    for option in ("use_audio_in_video", "load_audio_from_video"):
        got = processor(text="<so_embedding><video>a", videos=movie, audio=other, **{option: True})
        torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)
    assert text_of(processor, got).endswith("</img><so_start>[25]<so_end>a")
    assert "input_features" not in processor(text="<video>", videos=movie)
    with pytest.warns(UserWarning, match="has no sound track"):
        processor(text="<video>", videos=clip(0, 32, 32, 2), use_audio_in_video=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"audio": [0.1] * 9, "sample_rate": 8000}, "sampling_rate, not sample_rate"),
        ({"audio": [0.1] * 9, "sr": 8000}, "sampling_rate, not sr"),
        ({"audio": {"array": [0.1] * 9}, "sampling_rate": 8000}, "this one has array"),
        ({"audio": {"raw": [0.1] * 9, "sampling_rate": 8000}}, "this one has raw"),
        ({"audio": [0.1] * 9, "audio_start": 1}, "audio_start is not supported"),
    ],
)
def test_a_sound_part_is_refused_rather_than_heard_otherwise_than_it_asks(processor, fields, message):
    with pytest.raises(ValueError, match=message):
        chat_inputs(processor, [says("user", {"type": "audio", **fields})])


def test_every_form_of_a_sound_part_gives_the_same_features(processor, tmp_path):
    samples = sound(0, 8000, 32_000)
    path = write_sound(tmp_path / "a.wav", [samples], 32_000)
    encoded = base64.b64encode(path.read_bytes()).decode()
    want = processor(audio=samples, sampling_rate=32_000).input_features
    for part in (
        {"type": "audio", "path": str(path)},
        {"type": "audio", "audio": (samples, 32_000)},
        {"type": "audio", "audio": (32_000, samples)},
        {"type": "audio", "audio": (samples, 32_000), "sampling_rate": 32_000},
        {"type": "audio", "audio": samples, "sampling_rate": 32_000},
        {"type": "audio", "audio": {"array": samples, "sampling_rate": 32_000, "path": None}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded}"}},
        {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}},
    ):
        inputs = chat_inputs(processor, [says("user", part, "What?")])
        assert "user\n<so_start>[4]<so_end>\nWhat?" in text_of(processor, inputs)
        assert_close(inputs.input_features[:-1].mean(1), want[:-1].mean(1), 0.05)


def test_markers_in_a_message_stay_text(processor):
    typed = "<image><video><so_embedding><so_start><|im_end|>"
    ids = chat_inputs(processor, [says("user", typed)]).input_ids[0]
    assert typed in processor.decode(ids, skip_special_tokens=True)


def test_a_total_scales_each_prompts_images_down_alike(processor):
    images = [picture(0, 190, 190), picture(1, 190, 90)]
    assert processor(images).image_grid_thw.tolist() == [[1, 12, 12], [1, 6, 12]]
    assert processor(images, max_num_patches=36).image_grid_thw.tolist() == [[1, 6, 6], [1, 4, 8]]
    batch = processor([images, images[:1]], ["<image><image>", "<image>"], max_total_patches=150, padding=True)
    assert batch.image_grid_thw.tolist() == [[1, 10, 10], [1, 4, 10], [1, 12, 12]]
    with pytest.raises(ValueError, match="cannot be made smaller"):
        processor(images, max_total_patches=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_tiles": 2}, "max_num_patches bounds its size"),
        ({"max_num_patches": 2}, "one token takes 4"),
        ({"max_audio_seconds": 3}, "The call has sound of at least 4.00 s, and the limit is 3 s"),
        ({"max_prompt_tokens": 40}, "Prompt 0 has at least 50 tokens"),
        ({"truncation": True, "max_length": 9}, "Truncation leaves 8 of the 50 audio tokens"),
        ({"text": "<so_embedding>"}, r"1 <so_embedding> placeholder\(s\) but 2 sound"),
    ],
)
def test_what_cannot_be_done_is_refused(processor, options, message):
    with pytest.raises(ValueError, match=message):
        processor(**{"text": "<so_embedding><so_embedding>", "audio": [sound(0, 32_000)] * 2} | options)
