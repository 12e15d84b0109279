"""Which frames are taken from a video, with what pixels, and under what words."""

import io
import random
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, assert_close, chat_inputs, clip, data_url, encoded, picture, run_python, says
from support.video_samples import CODECS, frame_numbers, numbered_frame, sampled, seconds, write_video
from transformers.video_utils import VideoMetadata

from nemotron_h_vl import video_io
from nemotron_h_vl.media.video_files import VideoFile

FRAME = "<img><video><video><video><video></img>\n"


def test_the_published_wording_with_and_without_times(processor):
    frames = list(clip(0, 40, 30, 2))
    timed = processor(text="a<video>\nb", videos=frames, videos_kwargs={"video_metadata": VideoMetadata(2, fps=3)})
    assert processor.decode(timed.input_ids[0]) == (
        f"aThis is a video:\nFrame 1 sampled at 0.00 seconds: {FRAME}Frame 2 sampled at 0.33 seconds: {FRAME}\nb"
    )
    plain = processor(text="<video>", videos=frames, return_tensors="pt")
    assert processor.decode(plain.input_ids[0]) == f"This is a video:\nFrame 1: {FRAME}Frame 2: {FRAME}"
    assert list(plain) == ["input_ids", "attention_mask", "pixel_values_videos", "video_num_frames"]
    assert torch.equal(plain.pixel_values_videos, processor(frames, max_num_tiles=1).pixel_values)


def test_every_form_of_a_video_gives_the_same_pixels(processor, tmp_path):
    array = clip(1, 50, 30, 11)
    frames, paths = [Image.fromarray(frame) for frame in array], [tmp_path / f"frame{n}.png" for n in range(1, 12)]
    for frame, path in zip(frames, paths, strict=True):
        frame.save(path)
    (tmp_path / "._frame1.png").write_text("resource fork")
    (tmp_path / "notes.txt").write_text("not a frame")
    lossless = tmp_path / "clip.mkv"
    write_video(lossless, list(array), 2, codec="ffv1", prepare=lambda stream: setattr(stream, "pix_fmt", "bgr0"))
    tensor, files = torch.from_numpy(array).permute(0, 3, 1, 2), list(map(encoded, frames))
    want = processor(frames, max_num_tiles=1).pixel_values
    for video in (
        *(array, list(array), tensor, tensor / 255, frames, paths, files, list(map(data_url, files)), tmp_path),
        list(map(io.BytesIO, files)),
        *(str(tmp_path), video_io.load_frames_from_directory(tmp_path), lossless, lossless.read_bytes()),
        *(io.BytesIO(lossless.read_bytes()), data_url(lossless.read_bytes(), "video/x-matroska")),
    ):
        assert torch.equal(processor(text="<video>", videos=video).pixel_values_videos, want)
        assert torch.equal(processor(text="<video>", videos=[video]).pixel_values_videos, want)
        in_message = chat_inputs(processor, [says("user", {"type": "video", "video": video})])
        assert torch.equal(in_message.pixel_values_videos, want)


def test_several_videos_nested_or_flat_with_images_beside_them(processor, tmp_path):
    short, long = ([numbered_frame(n) for n in numbers] for numbers in ([7], [1, 2, 3]))
    file, prompts = write_video(tmp_path / "a.mp4", 10), ["<video> <image> <video>", "none", "<video>"]
    for videos in ([[long, file], [], [short]], [long, file, short], [[long, file], None, short]):
        inputs = processor([picture(0, 9, 9)], prompts, videos, video_metadata=[{"fps": 4}, None, None])
        assert (inputs.video_num_frames, frame_numbers(inputs.pixel_values_videos)) == ([3, 2, 1], [1, 2, 3, 0, 5, 7])
        assert [ids.count(processor.video_token_id) for ids in inputs.input_ids] == [20, 0, 4]
    with pytest.raises(ValueError, match=r"Prompt 0 has 2 <video> placeholder\(s\) but 1 video"):
        processor([picture(0, 9, 9)], prompts, [[long], [file], [short]])


@pytest.mark.parametrize("suffix", CODECS)
def test_two_frames_a_second_from_each_container(processor, tmp_path, suffix):
    rate = 30 if suffix == ".mpg" else 10
    file = write_video(tmp_path / f"a{suffix}", 8 * rate, rate)
    assert sampled(processor, file) == (list(range(0, 8 * rate, rate // 2)), seconds(np.arange(16) / 2))


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_times_do_not_drift(processor, tmp_path, suffix):
    numbers, times = sampled(processor, write_video(tmp_path / f"a{suffix}", 1450, Fraction(24000, 1001)))
    assert (numbers[-1], times[-1]) == (1439, "60.02")
    assert_close(torch.tensor(list(map(float, times))), torch.tensor(numbers) * 1001 / 24000, 0.0056)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open-gop.mp4", {"settings": {"x264-params": "open-gop=1:bframes=5:b-adapt=0:scenecut=0"}}),
        ("hevc.mov", {"codec": "libx265", "settings": {"x265-params": "log-level=none"}}),
        ("vp8.webm", {"codec": "libvpx"}),
        ("no-count-or-duration.webm", {"live": "1"}),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("longer-sound.mp4", {"audio_seconds": 13}),
        ("longer-sound.webm", {"audio_seconds": 13}),
        ("late-start.mkv", {"output_ts_offset": "50"}),
        ("late-start.ts", {"output_ts_offset": "50"}),
        ("b-frames.avi", {"codec": "libx264", "settings": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}}),
        ("intra-refresh.mp4", {"settings": {"x264-params": "intra-refresh=1:keyint=8:scenecut=0"}}),
    ],
)
def test_any_choice_of_frames_is_decoded_exactly(processor, tmp_path, name, options):
    file = write_video(tmp_path / name, 100, **options)
    for count in (1, 2, 4, 10, 34, 100):
        numbers = np.linspace(0, 99, count).astype(int)
        assert sampled(processor, file, num_frames=count) == (numbers.tolist(), seconds(numbers / 10))


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".ts"])
def test_only_the_stretches_before_sampled_frames_are_decoded(processor, tmp_path, monkeypatch, suffix):
    file, decode, decoded = write_video(tmp_path / f"a{suffix}", 600), VideoFile._decode, []
    monkeypatch.setattr(VideoFile, "_decode", lambda *args: (decoded.append(1) or frame for frame in decode(*args)))
    assert sampled(processor, file, num_frames=2)[0] == [0, 599]
    assert len(decoded) <= 2 * 24  # the distance between key frames


def test_recordings_joined_end_to_end_run_on(processor, tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", [numbered_frame(20 * n + m) for m in range(20)]) for n in range(3)]
    joined = b"".join(part.read_bytes() for part in parts)
    assert sampled(processor, joined) == (list(range(0, 60, 5)), seconds(np.arange(12) / 2))


def test_times_in_the_names_of_frames_count_as_numbers(processor, tmp_path):
    for number, time in enumerate((0, 0.25, 0.5, 2, 10.5)):
        Image.fromarray(numbered_frame(number)).save(tmp_path / f"t{time}.png")
    assert sampled(processor, tmp_path)[0] == [0, 1, 2, 3, 4]


def test_a_trimmed_file_starts_where_its_edit_list_says(processor, tmp_path):
    file = write_video(tmp_path / "a.mp4", 30, times=[100 * (number - 7) for number in range(30)])
    assert sampled(processor, file, fps=1) == ([7, 17, 27], ["0.00", "1.00", "2.00"])


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("seed", range(3))
def test_a_variable_frame_rate(processor, tmp_path, suffix, seed):
    rng = random.Random(seed)
    times = np.cumsum([0, *(rng.choice((20, 20, 20, 40, 1700)) for _ in range(40))]).tolist()
    file = write_video(tmp_path / f"a{suffix}", len(times), 50, times)
    nearest = {min(range(41), key=lambda n: abs(times[n] - moment)) for moment in range(0, times[-1] + 1, 500)}
    numbers, shown = sampled(processor, file)
    assert set(numbers) - {40} == nearest - {40}  # the muxer decides how long the last frame lasts
    assert shown == seconds(times[number] / 1000 for number in sorted(set(numbers)))
    numbers, shown = sampled(processor, file, num_frames=30)
    assert (len(set(numbers)), numbers[0], numbers[-1]) == (30, 0, 40)
    assert shown == seconds(times[number] / 1000 for number in sorted(numbers))


def test_a_gif_has_its_own_delays_and_is_transparent_on_white(processor, tmp_path):
    frames = [Image.fromarray(numbered_frame(number)) for number in (1, 2, 3)]
    frames[0].save(file := tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=[1000, 500, 500])
    assert sampled(processor, file) == ([1, 2, 3], ["0.00", "1.00", "1.50"])
    for unusual in (file.read_bytes()[:-1], file.read_bytes() + bytes(9)):
        assert sampled(processor, unusual)[0] == [1, 2, 3]
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(file)
    assert torch.equal(processor(videos=file).pixel_values_videos, processor(Image.new("L", (8, 8), 255)).pixel_values)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_metadata(processor, tmp_path, degrees, mirrored):
    """PyAV documents its setter: anticlockwise, and then mirrored."""
    stored = picture(0, 96, 48)

    def prepare(stream):
        stream.pix_fmt = "rgb24"
        stream.set_display_rotation(degrees, hflip=mirrored)

    file = write_video(tmp_path / "a.mov", [np.array(stored)], codec="png", prepare=prepare)
    shown = stored.rotate(degrees, expand=True)
    shown = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown
    assert torch.equal(processor(videos=file).pixel_values_videos, processor(shown, max_num_tiles=1).pixel_values)


def test_at_most_128_frames_spread_over_the_whole_video(processor, tmp_path):
    file, frames = write_video(tmp_path / "a.mp4", 1271), [numbered_frame(number) for number in range(255)]
    assert sampled(processor, file)[0] == list(range(0, 1271, 10))
    assert sampled(processor, file, fps=1e308)[0] == list(range(0, 1271, 10))
    assert sampled(processor, frames)[0] == list(range(0, 255, 2))
    assert sampled(processor, file, max_frames=3)[0] == [0, 635, 1270]
    assert len(sampled(processor, file, max_frames=300)[0]) == 255


@pytest.mark.parametrize(
    ("options", "numbers", "times"),
    [
        ({"video_metadata": {"fps": 4}}, range(5), [0, 0.25, 0.5, 0.75, 1]),
        ({"video_metadata": {"fps": 4}, "fps": 2}, [0, 2, 4], [0, 0.5, 1]),
        ({"video_metadata": {"fps": 4}, "num_frames": 2}, [0, 4], [0, 1]),
        ({"video_metadata": VideoMetadata(90, 10, frames_indices=[5, 6, 9, 20, 80])}, range(5), [0.5, 0.6, 0.9, 2, 8]),
        ({"fps": 0.5}, range(5), [0, 2, 4, 6, 8]),
        ({"num_frames": 3}, [0, 2, 4], []),
        ({"num_frames": 9}, range(5), []),
    ],
)
def test_frames_count_as_sampled_unless_the_call_asks(processor, options, numbers, times):
    assert sampled(processor, [numbered_frame(n) for n in range(5)], **options) == (list(numbers), seconds(times))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps must be a number above 0"),
        ({"fps": float("nan")}, "fps must be a number above 0"),
        ({"num_frames": 2.5}, "num_frames must be an integer"),
        ({"fps": 1, "num_frames": 2}, "Give one of them"),
        ({"video_metadata": [None, None]}, r"describes 2 video\(s\), but there are 1"),
        ({"video_metadata": {"fps": 1, "frames_indices": [0]}}, "each of the 2 frames"),
        ({"videos": "photo.jpg"}, r"An image \('photo.jpg'\) stands where a video should"),
        ({"videos": np.zeros((0, 9, 9, 3), np.uint8)}, "no frames"),
        ({"videos": ROOT / "tests" / "data"}, "data' has no frames"),
        ({"videos": b"a file", "video_metadata": {"fps": 1}}, "has its own times"),
    ],
)
def test_a_mistake_in_the_options(processor, options, message):
    with pytest.raises(ValueError, match=message):
        processor(**{"text": "<video>", "videos": clip(0, 9, 9, 2)} | options)


@pytest.mark.parametrize("share", [0, 0.02, 0.6, 0.9])
@pytest.mark.parametrize(
    ("name", "muxer"),
    [("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("a.webm", {}), ("a.gif", {}), ("a.avi", {})],
)
def test_a_file_that_is_cut_off_is_refused_by_name(processor, tmp_path, name, muxer, share):
    whole = write_video(tmp_path / name, list(clip(0, 96, 64, 40)), **muxer).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(ValueError, match=rf"{name}': it is (cut off|empty)"):
        processor(videos=tmp_path / name)


def test_files_that_are_no_video_are_refused_by_name(processor, tmp_path):
    write_video(other := tmp_path / "other.ts", 10)
    (tmp_path / "notes.txt").write_text("FFmpeg would play this as a terminal's output.\n" * 99)
    (tmp_path / "list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    with av.open(str(tmp_path / "sound.m4a"), "w") as container:
        stream = container.add_stream("aac", 48000)
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 4800), np.float32), "fltp", "stereo")
        silence.rate = 48000
        container.mux([*stream.encode(silence), *stream.encode()])
    for name in ("notes.txt", "list.m3u8", "list.mp4", "sound.m4a", "absent.mp4"):
        with pytest.raises(ValueError, match=rf"{name}': .*(not a video|no video track|No such file)"):
            processor(videos=tmp_path / name)


def test_without_pyav_the_error_says_what_to_install(processor, tmp_path, monkeypatch):
    file = write_video(tmp_path / "a.mp4", 3)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match="pip install av"):
        processor(videos=file)


@pytest.mark.slow
def test_video_io_works_as_a_top_level_module(tmp_path):
    for number in (10, 2, 1):
        Image.new("RGBA", (number, 4), (0, 0, 0, 0)).save(tmp_path / f"frame{number}.png")
    script = """
import video_io
frames = video_io.load_frames_from_directory(".")
urls, metadata = video_io.frames_to_data_urls_with_metadata(frames, 4)
assert [(frame.width, frame.getpixel((0, 0))) for frame in frames] == [(n, (255, 255, 255)) for n in (1, 2, 10)]
assert len(urls) == 3 and urls[0].startswith("data:image/jpeg;base64,/9j/")
assert (metadata.total_num_frames, metadata.fps, metadata.duration) == (3, 4, 0.5)
_, single = video_io.frames_to_data_urls_with_metadata(frames[:1], 4)
print(single.fps, single.duration)
"""
    assert run_python("-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT)).stdout == "None None\n"
