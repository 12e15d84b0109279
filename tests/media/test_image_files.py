"""Images in every form and as people really save them."""

import base64
import io
import struct
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence, TiffImagePlugin
from support import assert_close, chat_inputs, data_url, encoded, picture, says

from nemotron_h_vl.media import images
from nemotron_h_vl.media.image_viewing import as_shown

ORIENTATION = 0x0112
# The scene as each EXIF orientation stores it, from the standard's table of what row 0 and column 0 are.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: scene.swapaxes(0, 1)[::-1],
    7: lambda scene: scene.swapaxes(0, 1)[::-1, ::-1],
    8: lambda scene: scene.swapaxes(0, 1)[:, ::-1],
}
SCENE = np.uint8([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [240, 240, 240]]]).repeat(32, 0).repeat(64, 1)
INK = np.arange(64 * 64).reshape(64, 64) % 7 == 0


@pytest.fixture
def pixels(processor):
    return lambda image: processor(image).pixel_values


@pytest.fixture(autouse=True)
def heic_writer():
    pytest.importorskip("pillow_heif").register_heif_opener()


def test_every_form_gives_the_same_pixels_directly_and_in_a_message(processor, pixels, tmp_path, server):
    rgba = np.dstack([picture(0, 30, 20), np.array(picture(1, 30, 20))[..., 0]])
    Image.fromarray(rgba).save(path := tmp_path / "a.png")
    content, url, tensor = path.read_bytes(), f"{server.url}/a.png", torch.from_numpy(rgba).permute(2, 0, 1)
    on_white = 255 - (255.0 - rgba[..., :3]) * rgba[..., 3:] / 255
    want = pixels(path)
    for floats in (on_white / 255, tensor / 255):
        assert_close(pixels(floats), want, 0.02)
    forms = (str(path), content, io.BytesIO(content), data_url(content), url, Image.open(path), rgba, tensor)
    parts = [{"type": "image", "image": form} for form in forms]
    parts += [{"type": "image", "path": path, "text": None}, {"type": "image", "url": url}]
    parts += [{"type": "image", "base64": base64.b64encode(content).decode()}]
    parts += [{"type": "image_url", "image_url": source} for source in (url, {"url": data_url(content)})]
    assert all(torch.equal(pixels(form), want) for form in forms)
    assert all(torch.equal(chat_inputs(processor, [says("user", part)]).pixel_values, want) for part in parts)


def test_arrays_of_every_layout_and_depth(pixels):
    rgb = np.array(picture(0, 30, 20))
    tensor, grey = torch.from_numpy(rgb).permute(2, 0, 1), rgb[..., 0]
    for array in (rgb, rgb[..., ::-1].copy()[..., ::-1], rgb * np.uint16(257), rgb / 255, tensor, tensor[None] / 255):
        assert torch.equal(pixels(array), pixels(Image.fromarray(rgb)))
    for array in (grey, (grey * np.uint16(257)).astype(">u2"), grey[None], grey[..., None], grey / 255):
        assert torch.equal(pixels(array), pixels(Image.fromarray(grey)))
    assert torch.equal(pixels(INK), pixels(INK * np.uint8(255)))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_orientation(pixels, tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.fromarray(STORED[orientation](SCENE)).save(path := tmp_path / "photo", kind, exif=exif.tobytes())
    for source in (path, Image.open(io.BytesIO(path.read_bytes())), as_shown(Image.open(path))):
        assert (pixels(source) - pixels(SCENE)).abs().mean() < 0.06


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_data(pixels, kind):
    # Orientation 6, and a resolution that is stored as text.
    tags = struct.pack("<HHIHH", ORIENTATION, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    for stored, exif in ((STORED[6](SCENE), mistyped), (SCENE, b"Exif\0\0nonsense")):
        assert (pixels(encoded(Image.fromarray(stored), kind, exif=exif)) - pixels(SCENE)).abs().mean() < 0.06


def test_a_turned_tiff_that_the_caller_opened(pixels, tmp_path):
    Image.fromarray(STORED[6](SCENE[..., 0])).save(tmp_path / "scan.tif", tiffinfo={ORIENTATION: 6})
    assert torch.equal(pixels(Image.open(tmp_path / "scan.tif")), pixels(SCENE[..., 0]))


def test_lossless_formats_and_modes_are_exact(pixels):
    ink, photo = Image.fromarray(INK), picture(0, 40, 30)
    for kind in ("PNG", "BMP", "TIFF", "GIF"):
        assert torch.equal(pixels(encoded(ink, kind)), pixels(INK * np.uint8(255)))
    assert torch.equal(pixels(encoded(ink, "TIFF", compression="group4")), pixels(INK * np.uint8(255)))
    for kind in ("PNG", "BMP", "TIFF", "WEBP"):
        assert torch.equal(pixels(encoded(photo, kind, lossless=True)), pixels(np.array(photo)))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(pixels, kind):
    inks = Image.frombytes("CMYK", (128, 64), np.dstack([255 - SCENE, np.zeros((64, 128), np.uint8)]).tobytes())
    assert (pixels(encoded(inks, kind)) - pixels(SCENE)).abs().mean() < 0.02


def test_transparency_is_white_however_it_is_stored(pixels):
    alpha, black = INK * np.uint8(255), np.zeros((64, 64), np.uint8)
    palette = Image.frombytes("P", (64, 64), INK.tobytes())
    palette.putpalette([0] * 6)
    files = [
        encoded(Image.fromarray(np.dstack([black, black, black, alpha])), kind, lossless=True)
        for kind in ("PNG", "WEBP", "TIFF")
    ]
    files += [
        encoded(Image.fromarray(np.dstack([black, alpha]))),
        encoded(palette, transparency=0),
        encoded(palette, transparency=bytes([0, 255])),
        encoded(palette, "GIF", transparency=0, optimize=False),
        encoded(Image.fromarray(np.dstack([~INK * np.uint8(9)] * 3)), transparency=(9, 9, 9)),
        encoded(Image.fromarray(~INK * np.uint8(9)), transparency=9),
        encoded(Image.fromarray(~INK * np.uint16(900)), transparency=900),
    ]
    for file in files:
        assert torch.equal(pixels(file), pixels(255 - alpha))


def test_a_deep_tiff_in_which_zero_is_white():
    Image.new("I;16", (2, 2), 10 * 257).save(file := io.BytesIO(), "TIFF", tiffinfo={262: 0})
    assert as_shown(Image.open(file)).getpixel((0, 0)) == (245, 245, 245)


def test_deep_greyscale_is_scaled(pixels):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    deep = ramp * np.uint16(257)
    sources = [encoded(Image.fromarray(deep), kind) for kind in ("PNG", "TIFF", "PPM")]
    sources += [encoded(Image.fromarray(values), "TIFF") for values in (deep.astype(">u2"), ramp / np.float32(255))]
    for source in (*sources, Image.fromarray(deep), Image.fromarray(deep.astype(np.int32))):
        assert torch.equal(pixels(source), pixels(ramp))
    assert torch.equal(pixels(encoded(Image.new("I;16", (4, 4), 100), "PPM")), pixels(Image.new("L", (4, 4))))


@pytest.mark.parametrize(("size", "tiles"), [((1, 1), 1), ((20000, 2), 13), ((2, 20000), 13)])
def test_extreme_sizes(processor, pixels, size, tiles):
    image, settings = Image.new("RGB", size, (255, 0, 255)), processor.image_processor
    colour = (torch.tensor([1, 0, 1]) - torch.tensor(settings.norm_mean)) / torch.tensor(settings.norm_std)
    for source in (image, np.array(image), encoded(image)):
        assert_close(pixels(source), colour[:, None, None].expand(tiles, 3, 64, 64))


def test_pages_previews_and_animation(pixels):
    first, second = picture(0, 30, 20), picture(1, 30, 20)
    scan = encoded(first, "TIFF", save_all=True, append_images=[second, second])
    for source in (scan, Image.open(io.BytesIO(scan))):
        with pytest.raises(ValueError, match="3 pages"):
            pixels(source)
    assert torch.equal(pixels(ImageSequence.all_frames(Image.open(io.BytesIO(scan)))), pixels([first, second, second]))

    with TiffImagePlugin.AppendingTiffWriter(with_preview := io.BytesIO()) as writer:
        for page, kind in ((first, 0), (second, 1)):
            page.save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    assert torch.equal(pixels(with_preview.getvalue()), pixels(first))
    with_depth_map = encoded(first, "MPO", save_all=True, append_images=[second])
    assert torch.equal(pixels(with_depth_map), pixels(encoded(first, "JPEG")))
    with pytest.warns(UserWarning, match="one frame of an animated PNG"):
        assert torch.equal(pixels(encoded(first, save_all=True, append_images=[second])), pixels(first))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("share", [0, 0.001, 0.6])
def test_a_file_that_is_cut_off_is_refused_by_name(pixels, tmp_path, kind, share):
    whole = encoded(picture(0, 200, 200), kind)
    (tmp_path / "holiday").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(ValueError, match=r"^Cannot read the \w+ '.*holiday': .+$"):
        pixels(tmp_path / "holiday")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no-such.png", "'no-such.png': No such file"),
        ("file:///a.png", "only http, https and data URLs"),
        (".", "it is a folder"),
        (b"plain text", "not an image"),
        ("data:image/png;base64,A", "data:image/png.*base64"),
        (Image.new("RGB", (0, 0)), "empty"),
        (np.zeros((3, 9, 3), np.uint8), "not clearly"),
        (np.zeros((9, 9, 9), np.uint8), "not clearly"),
        (np.full((4, 4, 3), 200.0), "floats from 0 to 1"),
        (np.full((4, 4, 3), np.nan), "floats from 0 to 1"),
        (np.ones((4, 4, 3), np.int64), "int64"),
        (Image.new("F", (4, 4), 200.0), "black and white are not known"),
    ],
    ids=range(12),
)
def test_an_unreadable_image_is_refused_with_the_cause(pixels, source, message):
    with pytest.raises(ValueError, match=message):
        pixels(source)


def test_without_the_heic_extra_the_error_says_what_to_install(pixels, monkeypatch):
    photo = encoded(picture(0, 30, 20), "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.setattr(images, "_load_plugins", images._load_plugins.__wrapped__)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        pixels(photo)
