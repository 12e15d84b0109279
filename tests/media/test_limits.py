"""Input past a limit is refused before it is decoded, with the value, the limit and the option."""

import struct
import zlib

import pytest
import torch
from PIL import Image
from support import assert_close, chat_inputs, clip, count_calls, data_url, encoded, picture, says, text_ids
from support.video_samples import frame_numbers, write_video
from transformers import AutoProcessor

from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.video_files import VideoFile

PHOTO = picture(0, 320, 240)  # 13 tiles, of 4 tokens


@pytest.fixture
def no_decoding(monkeypatch):
    for reader in (Picture, VideoFile):
        monkeypatch.setattr(reader, "read", lambda *_: pytest.fail("decoded before the refusal"))


def png_that_claims(width, height):
    file = encoded(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.slow
def test_a_200_megapixel_photograph_works_and_pillows_limit_stays(processor):
    photo, limit = Image.new("L", (16320, 12240), 128), Image.MAX_IMAGE_PIXELS
    file = encoded(photo, "JPEG")
    assert_close(processor(file, max_num_tiles=1).pixel_values, processor(photo.crop((0, 0, 9, 9))).pixel_values, 1e-3)
    assert Image.MAX_IMAGE_PIXELS == limit < 16320 * 12240


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": png_that_claims(90000, 90000)}, "8,100,000,000 pixels.* 256,000,000. Raise max_image_pixels"),
        ({"images": PHOTO, "max_image_pixels": 76799}, "76,800 pixels.* 76,799. Raise max_image_pixels"),
        ({"images": PHOTO, "max_num_tiles": 10**9}, "1,000,000,000.* 2,048. Raise max_total_tiles"),
        ({"images": [PHOTO] * 200}, "2,600 tiles.* 2,048. Raise max_total_tiles"),
        ({"videos": [clip(0, 9, 9, 7)] * 2, "max_total_tiles": 13}, "14 tiles and frames.* 13. Raise max_total_tiles"),
        ({"videos": clip(0, 9, 9, 2), "num_frames": 129}, "129.* 128. Raise max_frames"),
        ({"text": "word " * 4_000_000}, "200,000 tokens.* 131,072. Raise max_prompt_tokens"),
        (
            {"images": [PHOTO] * 3, "text": ["<image>", "<image><image>"], "max_prompt_tokens": 100},
            "Prompt 1 has at least 104 tokens.* 100. Raise max_prompt_tokens",
        ),
        ({"text": "a" * 101, "max_prompt_tokens": 100}, "101 tokens.* 100. Raise max_prompt_tokens"),
    ],
    ids=range(9),
)
def test_past_a_limit(processor, no_decoding, arguments, message):
    with pytest.raises(ValueError, match=message):
        processor(**arguments)


def test_a_frame_has_the_limit_of_an_image(processor, no_decoding, tmp_path):
    with pytest.raises(ValueError, match=r"a\.mp4.*96 x 32 is 3,072 pixels.*max_image_pixels"):
        processor(videos=write_video(tmp_path / "a.mp4", 2), max_image_pixels=3071)


def test_exactly_at_each_limit(processor):
    limits = {"max_image_pixels": 76800, "max_total_tiles": 13, "max_prompt_tokens": 54}
    assert len(processor(PHOTO, "<image>", **limits).input_ids[0]) == 54


def test_limits_are_set_and_saved_like_max_num_tiles(published, tmp_path):
    processor = AutoProcessor.from_pretrained(published, max_frames=3)
    processor.max_prompt_tokens = 70
    processor.save_pretrained(tmp_path)
    loaded = AutoProcessor.from_pretrained(tmp_path)
    assert (loaded.max_frames, loaded.max_prompt_tokens, loaded.allow_paths_and_urls) == (3, 70, True)
    assert [loaded(videos=clip(0, 9, 9, 5), max_frames=most).video_num_frames for most in (4, None)] == [[4], [3]]
    with pytest.raises(ValueError, match="must be True or False"):
        loaded.allow_paths_and_urls = "no"


def test_the_models_context_counts_the_cache_but_not_padding_or_pruned_tokens(model, processor):
    inputs = processor(text="<video>", videos=clip(0, 9, 9, 8), return_tensors="pt")
    length, tower = inputs.input_ids.shape[1], count_calls(model.vision_model)
    model.config.llm_config.max_position_embeddings = limit = length - 16
    with pytest.raises(ValueError, match=f"{length - 8} positions.* context is {limit}.*max_position_embeddings"):
        model.generate(**inputs, video_pruning_rate=0.25)
    assert not tower
    cache = model(**inputs, video_pruning_rate=0.5).past_key_values
    with pytest.raises(ValueError, match=f"{limit + 2} positions"):
        model(text_ids(1, 2), cache=cache)
    model(text_ids(1, length), torch.arange(length)[None] >= 16)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("absent.png", {}, "404"),
        ("a.png", {"max_download_bytes": 99}, "bytes, and the limit is 99. Raise max_download_bytes"),
        ("endless", {"max_download_bytes": 10**6}, "at least .* 1,000,000. Raise max_download_bytes"),
        ("slow", {"download_timeout": 0.3}, "timed out.*download_timeout"),
        ("silent", {"download_timeout": 0.2}, "timed out.*download_timeout"),
    ],
)
def test_a_download_that_fails(processor, server, tmp_path, path, options, message):
    PHOTO.save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=f"/{path}': .*{message}"):
        processor(f"{server.url}/{path}", **options)


def test_a_video_is_fetched_once(processor, server, tmp_path):
    write_video(tmp_path / "a.mp4", 11)
    inputs = chat_inputs(processor, [says("user", {"type": "video_url", "video_url": {"url": f"{server.url}/a.mp4"}})])
    assert (frame_numbers(inputs.pixel_values_videos), server.requests) == ([0, 5, 10], ["/a.mp4"])


def test_one_switch_refuses_paths_and_urls_and_nothing_else(published, server, tmp_path):
    processor = AutoProcessor.from_pretrained(published, allow_paths_and_urls=False)
    PHOTO.save(photo := tmp_path / "a.png")
    video = write_video(tmp_path / "a.mp4", 3)
    images = (photo, str(photo), f"{server.url}/a.png", photo.as_uri(), {"path": str(photo)}, [str(photo)])
    videos = (video, str(tmp_path), f"{server.url}/a.mp4", [str(photo)], [f"{server.url}/a.png"])
    for kind, sources in (("image", images), ("video", videos)):
        for source in sources:
            with pytest.raises(ValueError, match="allow_paths_and_urls is False"):
                chat_inputs(processor, [says("user", {"type": kind, kind: source})])
    with pytest.raises(ValueError, match="allow_paths_and_urls is False"):
        processor.image_processor(photo)
    assert not server.requests
    inputs = processor(data_url(photo.read_bytes()), videos=data_url(video.read_bytes(), "video/mp4"))
    assert (inputs.num_patches, inputs.video_num_frames) == ([13], [1])
