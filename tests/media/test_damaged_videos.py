"""A damaged packet costs its own frame, and a forked process reads videos as its parent does."""

import random
import sys

import numpy as np
import pytest
import torch
from support import clip
from support.conversations import checked
from support.video_samples import sampled, seconds, write_video

from nemotron_h_vl import Conversation

av = pytest.importorskip("av")

# No frame refers to another, so each sound one still shows its number.
ALL_KEY_FRAMES = {"x264-params": "keyint=1"}
FORMATS = {
    "a.mp4": {"settings": ALL_KEY_FRAMES},
    "a.mkv": {"settings": ALL_KEY_FRAMES},
    "a.webm": {"prepare": lambda stream: setattr(stream, "gop_size", 0)},
    "a.avi": {"codec": "mjpeg", "prepare": lambda stream: setattr(stream, "pix_fmt", "yuvj420p")},
}


def damage(path, numbers):
    """Write over these packets, and leave the container whole."""
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        for number in numbers:
            start = content.index(bytes(packets[number]), packets[number].pos)
            content[start : start + packets[number].size] = b"\x7f" * packets[number].size
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("lost", [[15], [39], [37], sorted(random.Random(0).sample(range(1, 40), 12))], ids=str)
def test_the_other_frames_keep_their_own_times(processor, tmp_path, name, lost):
    file = damage(write_video(tmp_path / name, 40, **FORMATS[name]), lost)
    sound = [number for number in range(40) if number not in lost]
    with pytest.warns(UserWarning, match=f"{name}' is damaged") as caught:
        assert sampled(processor, file, num_frames=40) == (sound, seconds(number / 10 for number in sound))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:The video")
def test_a_neighbour_stands_in_for_a_sampled_frame(processor, model, tmp_path):
    file = damage(write_video(tmp_path / "a.mp4", 20, settings=ALL_KEY_FRAMES), [9, 10])
    assert sampled(processor, file) == ([0, 5, 11, 15], ["0.00", "0.50", "1.10", "1.50"])

    whole = write_video(tmp_path / "b.mp4", 3)
    inputs = processor(text="<video><video>", videos=[file, whole], num_frames=20)
    assert inputs.video_num_frames == [18, 3]
    assert torch.equal(inputs.pixel_values_videos[18:], processor(videos=whole, num_frames=3).pixel_values_videos)
    checked(Conversation(model, processor, num_frames=20), "What?", videos=file)


@pytest.mark.parametrize("packet", [1, 15, 24, 38, 39])
def test_frames_that_refer_to_a_damaged_one_are_those_that_ffmpeg_gives(processor, tmp_path, packet):
    file = damage(write_video(tmp_path / "a.mp4", list(clip(0, 64, 48, 40))), [packet])
    times = []
    with av.open(str(file)) as container:
        for each in container.demux(video=0):
            try:
                times += [frame.time for frame in each.decode()]
            except av.InvalidDataError:
                continue
    with pytest.warns(UserWarning, match="is damaged"):
        assert sampled(processor, file, num_frames=40)[1] == seconds(sorted(times))


@pytest.mark.filterwarnings("ignore:The video")
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_without_a_sound_frame_is_refused_by_name(processor, tmp_path, name):
    file = damage(write_video(tmp_path / name, 5, **FORMATS[name]), range(5))
    with pytest.raises(ValueError, match=f"{name}': it is (damaged|cut off before its first frame)"):
        processor(videos=file)


@pytest.mark.filterwarnings("ignore:The video")
@pytest.mark.parametrize(("name", "codec"), [("av1.mp4", "libsvtav1"), ("a.ts", "mpeg2video"), ("a.avi", "mpeg4")])
def test_noise_in_the_middle_leaves_frames_in_order(processor, tmp_path, name, codec):
    """AV1's decoder reports some damage as a lack of memory."""
    whole = write_video(tmp_path / name, list(clip(0, 96, 64, 30)), codec=codec).read_bytes()
    for seed in range(8):
        rng = random.Random(seed)
        start = rng.randrange(len(whole) // 10, len(whole) * 2 // 3)
        noise = rng.randbytes(rng.choice((16, 500, 2000)))
        numbers, times = sampled(processor, whole[:start] + noise + whole[start + len(noise) :], num_frames=30)
        assert 0 < len(numbers) == len(times) <= 30
        assert times == sorted(set(times), key=float)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_a_video_after_its_parent(processor, tmp_path):
    file = write_video(tmp_path / "a.mp4", [np.full((256, 256, 3), 90, np.uint8)] * 3)
    with av.open(str(file)) as container:  # the caller's own use of PyAV leaves threads behind too
        next(container.decode(video=0)).to_ndarray(format="rgb24")
    want = processor(videos=file).pixel_values_videos
    loader = torch.utils.data.DataLoader(
        [file],
        collate_fn=lambda files: processor(videos=files).pixel_values_videos,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), want)
