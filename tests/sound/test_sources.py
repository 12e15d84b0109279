"""Files and arrays -> mono at 16 kHz, held to the tones that they were made from."""

import io

import numpy as np
import pytest
import torch
from support import assert_close, clip, data_url
from support.sound_samples import tone, write_sound

from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.sound.sources import Sound, each_sound

MIXED = torch.from_numpy(tone(440, 1) + tone(1000, 1)) / 2
INNER = slice(500, 15_500)  # a resampler's filter rings at the ends


def read(source, **limits):
    return Sound(source, Limits(**limits)).read()


def stereo(rate, seconds=1):
    return [tone(440, seconds, rate), tone(1000, seconds, rate)]


@pytest.mark.parametrize(
    ("suffix", "rate", "tolerance"),
    [
        (".wav", 16_000, 1e-4),
        (".wav", 8_000, 1e-3),
        (".flac", 44_100, 1e-3),
        (".mp3", 44_100, 0.03),
        (".ogg", 48_000, 0.05),
    ],
)
def test_a_file_gives_the_mean_of_its_channels(tmp_path, suffix, rate, tolerance):
    path = write_sound(tmp_path / f"a sound é{suffix}", stereo(rate), rate)
    samples = read(path)
    assert len(samples) == 16_000
    assert_close(samples[INNER], MIXED[INNER], tolerance)
    content = path.read_bytes()
    for source in (content, io.BytesIO(content), data_url(content, "audio/x"), {"bytes": content, "path": "gone.wav"}):
        assert read(source).equal(samples)


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 48_000])
def test_an_array_at_any_rate(rate):
    channels = np.stack(stereo(rate))
    pcm = (channels * 2**15).astype(np.int16)
    for array in (channels, channels.T.astype(np.float64), pcm, torch.from_numpy(channels), channels.mean(0).tolist()):
        for source in ((array, rate), (rate, array), {"array": array, "sampling_rate": rate}):
            (only,) = each_sound([[source]])
            samples = read(only)
            assert (len(samples), samples.dtype) == (16_000, torch.float32)
            assert_close(samples[INNER], MIXED[INNER], 1e-3)


def test_what_16_khz_cannot_hold_is_filtered_out_and_a_few_samples_are_a_sound():
    assert read((tone(12_000, 1, 48_000), 48_000))[INNER].abs().max() < 1e-3
    assert len(read((np.ones(4, np.float32), 48_000))) == 2


def test_recordings_that_were_joined_may_change_their_rate(tmp_path):
    first = write_sound(tmp_path / "a.mp3", stereo(44_100), 44_100).read_bytes()
    second = write_sound(tmp_path / "b.mp3", [tone(3000, 1, 32_000)], 32_000).read_bytes()
    samples = read(first + second)
    assert 32_000 <= len(samples) < 36_000
    assert torch.fft.rfft(samples[-12_000:-4_000]).abs().argmax() * 2 == 3000


def test_a_track_that_starts_late_begins_with_silence(tmp_path):
    samples = read(write_sound(tmp_path / "a.mkv", stereo(16_000), 16_000, clip(0, 32, 32, 4), delay=1))
    assert not samples[:16_000].any()
    assert_close(samples[16_000:], MIXED, 1e-4)


def test_a_broken_file_is_named(tmp_path):
    whole = write_sound(tmp_path / "a.flac", stereo(44_100, 3), 44_100).read_bytes()
    movie = write_sound(tmp_path / "a.m4a", stereo(44_100, 3), 44_100).read_bytes()
    noise = np.random.RandomState(0).bytes(8000)
    broken = {
        "text.wav": b"not a sound at all",
        "header.flac": whole[:30],
        "cut.m4a": movie[: len(movie) // 2],
        "damaged.m4a": movie[:4000] + noise + movie[12_000:],
        "list.m3u8": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.flac\n",
    }
    for name, content in broken.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"Cannot read the sound .*{name}"):
            read(tmp_path / name)


def test_a_wav_file_that_is_cut_off_is_read_with_a_warning(tmp_path):
    content = write_sound(tmp_path / "a.wav", stereo(16_000), 16_000).read_bytes()
    with pytest.warns(UserWarning, match=r"may be cut off: it ends at 0\.50 s"):
        assert_close(read(content[:-32_000]), MIXED[:8000], 1e-4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros(0, np.float32), "is empty"),
        (np.full(9, np.nan), "NaN"),
        (np.zeros((20, 20)), "up to 8 channels"),
        (np.zeros(9, np.int64), "not int64"),
        ((np.zeros(9), 44.1), "sampling_rate must be an integer"),
        ((np.zeros(9), 16), "from 1,000 to"),
        ({"array": np.zeros(9), "sample_rate": 8000}, "has array, sample_rate"),
        ({"raw": np.zeros(9), "sampling_rate": 8000}, "has raw, sampling_rate"),
    ],
)
def test_an_array_that_is_no_sound_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        read(source)


@pytest.mark.filterwarnings("error")
def test_16_bit_values_in_another_dtype_give_a_warning():
    pcm = (tone(440, 0.1) * 2**15).astype(np.int16)
    for array in (pcm.astype(np.int32), pcm.astype(np.float32), pcm.tolist()):
        with pytest.warns(UserWarning, match="reach 13,107.*int16"):
            read(array)
    for array in (pcm.astype(np.int32) << 16, np.zeros(9, np.int32), pcm // 5000, tone(440, 0.1) * 4):
        read(array)


def test_a_long_sound_is_refused_before_it_is_decoded(tmp_path):
    path = write_sound(tmp_path / "a.mp3", stereo(16_000, 2), 16_000)
    assert len(read(path, max_audio_seconds=2)) == 32_000
    for source in (path, tone(440, 2)):
        with pytest.raises(ValueError, match=r"the limit is 1 s\. Raise max_audio_seconds"):
            Sound(source, Limits(max_audio_seconds=1))
