"""A turn keeps what it was shown, decodes it once, and holds nothing that its messages do not."""

import copy
import gc
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from support import PeakMemory, assert_close, chat_inputs, clip, count_calls, picture, says
from support.conversations import Recorder, checked
from support.video_samples import write_video

from nemotron_h_vl import Conversation
from nemotron_h_vl.chat.media_decoder import MediaDecoder, MediaItem
from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.video_files import VideoFile


def logits_of(chat, *content, **options):
    seen = Recorder()
    speak = chat.ask if content else chat.reply
    speak(*content, logits_processor=[seen], max_new_tokens=2, **options)
    return torch.stack(seen)


def camera(form, folder):
    """A function from a seed to a part. It writes over the source that it gave before."""
    frames = np.zeros((3, 20, 30, 3), np.uint8)
    image = Image.new("RGB", (30, 20))
    folder.mkdir(parents=True)
    parts = {
        "path": {"type": "image", "path": folder / "0.png"},
        "openai": {"type": "image_url", "image_url": {"url": str(folder / "0.png")}},
        "array": {"type": "image", "image": frames[0]},
        "tensor": {"type": "image", "image": torch.from_numpy(frames[0])},
        "pil": {"type": "image", "image": image},
        "video file": {"type": "video", "video": folder / "a.mp4"},
        "video array": {"type": "video", "video": frames},
        "frames": {"type": "video", "video": list(frames)},
        "folder": {"type": "video", "video": folder},
    }

    def shoot(seed):
        frames[:] = clip(seed, 30, 20, 3)
        image.paste(Image.fromarray(frames[0]))
        image.save(folder / "0.png")
        write_video(folder / "a.mp4", list(frames))
        return parts[form]

    return shoot


@pytest.mark.parametrize(
    "form", ["path", "openai", "array", "tensor", "pil", "video file", "video array", "frames", "folder"]
)
def test_a_source_that_is_overwritten_leaves_the_history_alone(model, processor, tmp_path, form):
    shoot = camera(form, tmp_path / "live")
    chat = Conversation(model, processor)
    untouched = Conversation(model, processor)
    for seed in range(2):
        own = camera(form, tmp_path / str(seed))(seed)
        assert_close(logits_of(chat, [shoot(seed)]), logits_of(untouched, [own]))

    shoot(2)
    want = logits_of(Conversation(model, processor, pickle.loads(pickle.dumps(untouched.messages))), "And?")
    for messages in (chat.messages, copy.deepcopy(chat.messages)):  # with no cache
        assert_close(logits_of(Conversation(model, processor, messages), "And?"), want)


def test_one_message_that_is_put_in_again_and_again_is_read_each_time(model, processor, tmp_path):
    shoot = camera("path", tmp_path / "live")
    message = says("user", shoot(0), "What?")
    chat = Conversation(model, processor)
    for seed in range(2):
        shoot(seed)
        chat.messages[:] = [message]
        checked(chat)


def test_messages_still_read_as_they_were_given_once_the_file_is_gone(model, processor, tmp_path):
    path = tmp_path / "a.png"
    picture(0, 20, 20).save(path)
    chat = Conversation(model, processor)
    chat.ask("What?", images=str(path), max_new_tokens=1)
    first = chat.messages[0]
    path.unlink()
    assert chat.ask("And?", max_new_tokens=1).reused_tokens > 0
    assert chat.messages[0] is first
    assert json.loads(json.dumps(first)) == first == says("user", {"type": "image", "image": str(path)}, "What?")


def test_new_settings_refuse_a_source_that_has_changed(model, processor, tmp_path):
    shoot = camera("path", tmp_path / "live")
    chat = Conversation(model, processor)
    checked(chat, [shoot(0)])
    shoot(1)
    processor.max_num_tiles = 1
    with pytest.raises(ValueError, match=r"earlier image .* has changed since"):
        chat.ask("And?")
    processor.max_num_tiles = 12
    assert chat.ask("And?", max_new_tokens=1).reused_tokens > 0


def test_a_text_turn_neither_decodes_nor_copies_the_tiles(model, processor, monkeypatch):
    chat = Conversation(model, processor)
    chat.ask("These?", images=[picture(seed, 320, 240) for seed in range(5)], max_new_tokens=1)
    tile_bytes = sum(part.decoded[0].tiles.nbytes for part in chat.messages[0]["content"][:5])
    monkeypatch.setattr(Picture, "__init__", lambda *_: pytest.fail("opened again"))
    with PeakMemory() as memory:
        chat.ask("And?", max_new_tokens=1)
    assert memory.peak < tile_bytes


def test_the_tiles_go_with_their_message(model, processor):
    chat = Conversation(model, processor)
    chat.ask("This?", images=picture(0, 9, 9), max_new_tokens=1)
    tiles = weakref.ref(chat.messages[0]["content"][0].decoded[0].tiles)
    del chat.messages[:2]
    chat.ask("Hi", max_new_tokens=1)
    gc.collect()
    assert tiles() is None


@pytest.mark.parametrize("limit", [{"max_total_tiles": 20}, {"max_prompt_tokens": 80}])
def test_a_turn_is_counted_with_the_history_before_it_is_decoded(model, processor, monkeypatch, limit):
    chat = Conversation(model, processor, max_num_tiles=2, **limit)
    chat.ask("A", images=picture(0, 128, 64), max_new_tokens=1)
    monkeypatch.setattr(Picture, "read", lambda *_: pytest.fail("decoded"))
    with pytest.raises(ValueError, match=f"Raise {min(limit)}"):
        chat.ask("B", images=[picture(1, 128, 64)] * 6)


def test_decoded_media_stand_for_their_sources(model, processor, tmp_path, monkeypatch):
    image = picture(0, 130, 60)
    video = write_video(tmp_path / "a.mp4", 20)
    want = processor(image, "<image><video>", video, fps=1, return_tensors="pt")
    want_logits = logits_of(Conversation(model, processor, fps=1), "?", images=image, videos=video)

    items = [MediaItem("image", image), MediaItem("video", video)]
    image, video = MediaDecoder(processor, {"fps": 1}).decode(items)
    for reader in (Picture, VideoFile):
        monkeypatch.setattr(reader, "__init__", lambda *_: pytest.fail("opened again"))
    got = processor(image, "<image><video>", video, return_tensors="pt")
    torch.testing.assert_close(dict(got), dict(want), atol=0, rtol=0)
    in_message = chat_inputs(processor, [says("user", {"type": "video", "video": video})])
    assert torch.equal(in_message.pixel_values_videos, want.pixel_values_videos)
    assert_close(logits_of(Conversation(model, processor, fps=1), "?", images=image, videos=video), want_logits)


def test_video_metadata_waits_for_its_videos(model, processor):
    metadata = [{"fps": 4, "frames_indices": np.array([1, 5, 9])}, {"fps": 1}]
    chat = Conversation(model, processor, video_metadata=metadata)
    chat.ask("Hi", max_new_tokens=1)
    chat.ask("This?", videos=clip(0, 9, 9, 3), max_new_tokens=1)
    chat.ask("Why?", max_new_tokens=1)
    assert checked(chat, "And this?", videos=clip(1, 9, 9, 2)).reused_tokens > 0
    with pytest.raises(ValueError, match=r"describes 2 video\(s\), but there are 3"):
        chat.ask("And this?", videos=clip(2, 9, 9, 2))


def test_the_same_picture_put_in_anew_keeps_the_cache(model, processor):
    chat = Conversation(model, processor)
    encodings = count_calls(model.vision_model)
    chat.ask("This?", images=picture(0, 9, 9), max_new_tokens=1)
    chat.messages[0]["content"][0]["image"] = picture(0, 9, 9)
    chat.ask("And?", max_new_tokens=1)
    assert encodings == [1]
