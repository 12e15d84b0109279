"""What real containers hold besides frames, shown as a player shows it."""

import struct
from fractions import Fraction

import numpy as np
import pytest
import torch
from support import picture
from support.video_samples import numbered_frame, sampled, seconds, write_video

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_files import VideoFile

av = pytest.importorskip("av")

# A matrix's name in FFmpeg -> the shares of red and blue in its luma.
MATRICES = {"bt709": (0.2126, 0.0722), "smpte170m": (0.299, 0.114), "bt2020nc": (0.2627, 0.0593)}
HDR = {"colorspace": "bt2020nc", "color_primaries": "bt2020"}


def first_frame(path, **options):
    ((_, pixels),) = VideoFile(MediaFile(path, Limits()), Limits(), **options).read([0])
    return pixels.astype(int)


def write_colour(path, rgb, bits=8, **tags):
    """One flat frame. `rgb` runs from 0 to 1, and is encoded here by the formulas of the standards."""
    red_share, blue_share = MATRICES[tags.get("colorspace", "smpte170m")]
    red, green, blue = rgb
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    chroma = np.array([(blue - luma) / (2 - 2 * blue_share), (red - luma) / (2 - 2 * red_share)])
    if tags.get("color_range") == "pc":
        values = np.array([luma, *chroma]) * (2**bits - 1) + [0, 2 ** (bits - 1), 2 ** (bits - 1)]
    else:
        values = np.array([16 + 219 * luma, *(128 + 224 * chroma)]) * 2 ** (bits - 8)
    pixel_format = "yuv420p" if bits == 8 else "yuv420p10le"
    frame = av.VideoFrame(64, 64, pixel_format)
    for plane, value in zip(frame.planes, values.round(), strict=True):
        dtype = np.dtype("u1" if bits == 8 else "<u2")
        plane.update(np.full(plane.buffer_size // dtype.itemsize, value, dtype))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 1, width=64, height=64, options={"qp": "0", **tags})
        stream.pix_fmt = pixel_format
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def remux(source, path, bitstream_filter):
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        rewrite = av.BitStreamFilterContext(bitstream_filter, old.streams.video[0], stream)
        for packet in old.demux(video=0):
            for rewritten in rewrite.filter(packet if packet.size else None):
                rewritten.stream = stream
                new.mux(rewritten)
    return path


def splice(path, parents, find, removed, inserted):
    """Change an MP4 whose index comes last, at the box `find`, and correct the sizes of the boxes around it."""
    content = bytearray(path.read_bytes())
    index = content.rindex(b"moov")
    start = content.index(find, index) - 4
    content[start : start + removed] = inserted
    for parent in parents.split():
        place = content.index(parent, index) - 4
        struct.pack_into(">I", content, place, struct.unpack_from(">I", content, place)[0] + len(inserted) - removed)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("color_range", ["tv", "pc"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_colours_follow_the_files_matrix_and_range(tmp_path, matrix, color_range, bits):
    rgb = np.array([200, 40, 60])
    file = write_colour(tmp_path / "a.mp4", rgb / 255, bits, colorspace=matrix, color_range=color_range)
    assert np.abs(first_frame(file) - rgb).max() <= 3


@pytest.mark.parametrize("transfer", ["bt709", "iec61966-2-1", "log100", "log316", "bt1361e", "reserved"])
def test_any_ordinary_transfer_tag_leaves_the_values_alone(tmp_path, transfer):
    if transfer == "reserved":
        plain = write_colour(tmp_path / "plain.mp4", [0.2, 0.4, 0.8])
        file = remux(plain, tmp_path / "a.mp4", bitstream_filter="h264_metadata=transfer_characteristics=3")
    else:
        file = write_colour(tmp_path / "a.mp4", [0.2, 0.4, 0.8], color_trc=transfer)
    assert np.abs(first_frame(file) - [51, 102, 204]).max() <= 3


def test_colours_that_ffmpeg_cannot_convert_are_named(tmp_path):
    plain = write_colour(tmp_path / "plain.mp4", [0.2, 0.4, 0.8])
    file = remux(plain, tmp_path / "a.mp4", bitstream_filter="h264_metadata=matrix_coefficients=8")
    with pytest.raises(ValueError, match=r"a\.mp4': FFmpeg cannot convert its colours.* matrix 8"):
        first_frame(file)


def hdr_signal(rgb, transfer):
    """An ordinary colour in HDR, with white at 203 nits: BT.2087's matrix, and BT.2100's inverse EOTFs."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = to_bt2020 @ (np.array(rgb) / 255) ** 2.4
    if transfer == "smpte2084":
        power = (light * 203 / 10000) ** (2610 / 16384)
        return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    if transfer == "arib-std-b67":
        displayed = light * 203 / 1000
        scene = displayed * (displayed @ [0.2627, 0.6780, 0.0593]) ** (-0.2 / 1.2)
        logarithmic_part = 0.17883277 * np.log((12 * scene - 0.28466892).clip(min=1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic_part)
    return light ** (1 / 2.4)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67", "bt2020-10"])
@pytest.mark.parametrize("rgb", [(108, 108, 108), (180, 70, 80), (70, 150, 190), (20, 20, 20)])
def test_hdr_and_wide_gamut_show_the_colours_that_were_filmed(tmp_path, transfer, rgb):
    signal = hdr_signal(rgb, transfer)
    file = write_colour(tmp_path / "a.mp4", signal, 10, color_trc=transfer, **HDR)
    assert np.abs(first_frame(file) - rgb).max() <= 7  # a step of 8-bit PQ is up to 5 of these
    assert np.abs(first_frame(file, corrects=False) - 255 * signal).max() <= 4


@pytest.mark.parametrize(("transfer", "white"), [("smpte2084", 0.58), ("arib-std-b67", 0.75)])
def test_hdr_highlights_stay_brighter_than_white_paper(tmp_path, transfer, white):
    files = [
        write_colour(tmp_path / f"{level}.mp4", [level] * 3, 10, color_trc=transfer, **HDR)
        for level in (white, white + 0.1, 1)
    ]
    paper, lamp, peak = (first_frame(file).mean() for file in files)
    assert 220 < paper < 230 < lamp < peak


def test_for_vllm_leaves_the_frames_as_stored(processor, tmp_path):
    file = write_colour(tmp_path / "a.mp4", [0.75] * 3, 10, color_trc="arib-std-b67", **HDR)
    processor.for_vllm = True
    want = processor(first_frame(file, corrects=False).astype(np.uint8), max_num_tiles=1).pixel_values
    assert torch.equal(processor(videos=file).pixel_values_videos, want)


@pytest.mark.parametrize(("order", "first_row"), [("tff", 0), ("bff", 1)])
def test_an_interlaced_frame_shows_its_earlier_field(tmp_path, order, first_row):
    earlier = np.zeros((64, 96, 3), np.uint8)
    earlier[:, 16:32] = 255
    woven = np.roll(earlier, 40, axis=1)
    woven[first_row::2] = earlier[first_row::2]
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        options = {"x264-params": f"{order}=1", "qp": "1"}
        stream = container.add_stream("libx264", 25, width=96, height=64, options=options)
        graph = av.filter.Graph()
        source = graph.add_buffer(width=96, height=64, format="rgb24", time_base=Fraction(1, 25))
        graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
        graph.push(av.VideoFrame.from_ndarray(woven, "rgb24"))
        container.mux([*stream.encode(graph.pull()), *stream.encode()])
    assert np.abs(first_frame(tmp_path / "a.mp4") - earlier)[2:-2].max() < 16


def test_the_clean_aperture_is_cut_out_before_the_frame_is_turned(tmp_path):
    stored = np.array(picture(0, 96, 48))

    def prepare(stream):
        stream.pix_fmt = "rgb24"
        stream.set_display_rotation(90)

    def with_aperture(name, *fractions):
        file = write_video(tmp_path / name, [stored], codec="libx264rgb", settings={"qp": "0"}, prepare=prepare)
        box = struct.pack(">I4s8i", 40, b"clap", *fractions)
        return splice(file, b"moov trak mdia minf stbl stsd avc1", b"avcC", 0, box)

    file = with_aperture("a.mp4", 60, 1, 60, 2, 10, 1, -8, 2)  # 60 x 30, moved right by 10 and up by 4
    assert np.array_equal(first_frame(file), np.rot90(stored[5:35, 28:88]))
    too_large = with_aperture("b.mp4", 600, 1, 30, 1, 0, 1, 0, 1)
    assert np.array_equal(first_frame(too_large), np.rot90(stored))


def test_the_streams_own_cropping_is_exact_on_every_side(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", [np.array(picture(0, 96, 48))])
    crop = "h264_metadata=crop_left=10:crop_right=20:crop_top=6:crop_bottom=2"
    cropped = first_frame(remux(whole, tmp_path / "a.mp4", bitstream_filter=crop))
    assert np.abs(cropped - first_frame(whole)[6:-2, 10:-20]).max() <= 2


def test_the_shape_of_the_pixels_makes_no_difference_to_a_square_tile(processor, tmp_path):
    square = write_video(tmp_path / "square.mp4", 3)
    wide = remux(square, tmp_path / "wide.mp4", bitstream_filter="h264_metadata=sample_aspect_ratio=2/1")
    assert torch.equal(processor(videos=wide).pixel_values_videos, processor(videos=square).pixel_values_videos)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.webm", "libvpx", "yuva420p"), ("a.mov", "qtrle", "argb")],
)
def test_transparency_is_laid_on_white(processor, tmp_path, name, codec, pixel_format):
    """The frames are black, and transparent where their bars would be white."""
    frames = [np.dstack([np.zeros((32, 96, 3), np.uint8), 255 - numbered_frame(n)[..., 0]]) for n in range(40)]
    file = write_video(
        tmp_path / name,
        frames,
        codec=codec,
        settings={"auto-alt-ref": "0"},
        prepare=lambda stream: setattr(stream, "pix_fmt", pixel_format),
    )
    assert sampled(processor, file, num_frames=4)[0] == [0, 13, 26, 39]


def write_tracks(path, *tracks):
    """A track is (codec, the numbers of its frames, its disposition)."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, 2, width=96, height=32) for codec, _, _ in tracks]
        for stream, (codec, _, disposition) in zip(streams, tracks, strict=True):
            stream.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
            stream.disposition = av.stream.Disposition[disposition].value if disposition else 0
        for stream, (_, numbers, _) in zip(streams, tracks, strict=True):
            for number in numbers:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "other", "disposition"),
    [
        ("second-is-default.mp4", ("libx264", [9] * 6, None), "default"),
        ("second-is-default.mkv", ("libx264", [9] * 6, None), "default"),
        ("cover.mp4", ("png", [9], "attached_pic"), None),
        ("still-track.mkv", ("ffv1", [9], None), None),
    ],
)
def test_the_track_is_the_one_that_a_player_takes(processor, tmp_path, name, other, disposition):
    file = write_tracks(tmp_path / name, other, ("libx264", range(6), disposition))
    assert sampled(processor, file)[0] == list(range(6))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(("delay", "start"), [(1500, 1.5), (100, 0)])
def test_a_picture_that_starts_after_the_sound_keeps_the_players_clock(processor, tmp_path, suffix, delay, start):
    file = write_video(tmp_path / f"a{suffix}", 20, times=[delay + 100 * n for n in range(20)], audio_seconds=4)
    numbers, times = sampled(processor, file)
    assert numbers == [0, 5, 10, 15]
    assert [float(time) for time in times] == pytest.approx(start + np.arange(4) / 2, abs=0.03)


def test_an_edit_list_with_two_cuts_plays_them_without_a_pause(processor, tmp_path):
    file = write_video(tmp_path / "a.mp4", 60, movie_timescale="1000")
    content = file.read_bytes()
    (zero,) = struct.unpack_from(">i", content, content.rindex(b"elst") + 16)
    with av.open(str(file)) as container:
        ticks_per_frame = round(1 / container.streams.video[0].time_base / 10)
    cuts = b"".join(struct.pack(">IiI", 1000, zero + first * ticks_per_frame, 1 << 16) for first in (0, 35))
    splice(file, b"moov trak edts", b"elst", 28, struct.pack(">I4sII", 40, b"elst", 0, 2) + cuts)
    assert sampled(processor, file) == ([0, 5, 35, 40], seconds(np.arange(4) / 2))


def test_a_joined_recording_may_change_its_size_and_jump_ahead(processor, tmp_path):
    small = [numbered_frame(number) for number in range(10)]
    large = [numbered_frame(number).repeat(2, axis=0).repeat(2, axis=1) for number in range(10, 20)]
    first = write_video(tmp_path / "a.ts", small)
    second = write_video(tmp_path / "b.ts", large, output_ts_offset="3000")
    assert sampled(processor, first.read_bytes() + second.read_bytes()) == ([0, 5, 10, 15], seconds(np.arange(4) / 2))
