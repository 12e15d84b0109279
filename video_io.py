"""Frames on disk, and the two helpers that NVIDIA's video example imports.

That example imports this file as a top-level module, so it imports none of its siblings. They import from it.
"""

import base64
import io
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from transformers.video_utils import VideoMetadata

FRAME_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".heif",
    ".ppm",
    ".pgm",
)
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_frames_from_directory(frames_dir: str | os.PathLike[str]) -> list[Image.Image]:
    """The folder's images as RGB, with `frame2.png` before `frame10.png`."""
    frames = []
    for path in frame_paths(Path(frames_dir)):
        try:
            with Image.open(path) as image:
                frames.append(as_shown(image))
        except OSError as error:
            raise ValueError(f"Cannot read the image {str(path)!r}: {error}") from error
    return frames


def frames_to_data_urls_with_metadata(
    frames: Sequence[Image.Image], fps: float | None
) -> tuple[list[str], VideoMetadata]:
    """JPEG data URLs, and the processor's `video_metadata` for frames that were sampled at `fps`."""
    urls = []
    for frame in frames:
        as_shown(frame).save(jpeg := io.BytesIO(), "JPEG")
        urls.append("data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode())
    if len(frames) < 2 or fps is None:
        return urls, VideoMetadata(total_num_frames=len(frames))
    if not fps > 0:
        raise ValueError(f"fps must be a number above 0, not {fps!r}.")
    return urls, VideoMetadata(total_num_frames=len(frames), fps=fps, duration=(len(frames) - 1) / fps)


def frame_paths(folder: Path) -> list[Path]:
    """Numbers in the names count as numbers. Hidden files, such as macOS's `._frame1.png`, are not frames."""
    paths = [path for path in folder.iterdir() if path.suffix.lower() in FRAME_SUFFIXES and path.name[0] != "."]
    if not paths:
        raise ValueError(f"The folder {str(folder)!r} has no frames: no file ends in {', '.join(FRAME_SUFFIXES)}.")
    return sorted(paths, key=lambda path: (_words_and_numbers(path.stem), path.name))


def _words_and_numbers(name: str) -> list[str | Decimal]:
    return [
        Decimal(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", name))
    ]


def as_shown(image: Image.Image) -> Image.Image:
    """A new RGB image, as a viewer would show this one: upright, and on white where it is transparent."""
    _load(image)
    is_16_bit = image.mode.startswith("I;16") or image.format == "PPM"
    turn = None
    # Damaged EXIF data does not keep a viewer from showing a photograph. Pillow's exif_transpose fails on it.
    with suppress(SyntaxError, TypeError, ValueError, struct.error):
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = image.copy() if turn is None else image.transpose(turn)
    for key in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):  # or it would be turned again
        image.info.pop(key, None)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, is_16_bit)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _load(image: Image.Image) -> None:
    """A TIFF turns itself as it loads. Pillow scrambles it if it also maps the file, which needs the file's name."""
    name = vars(image).get("filename")
    if image.format == "TIFF" and name:
        vars(image)["filename"] = ""
    try:
        image.load()
    finally:
        if name:
            vars(image)["filename"] = name


def _to_8_bits(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Pillow's own conversion of deep greyscale clips it. Mode I holds 8-bit or 16-bit values, and does not say."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535 if is_16_bit or values.max() > 255 else 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"Its values run from {values.min():g} to {values.max():g}, so black and white are not known. Scale "
            "them to 8 or 16 bits, or to floats from 0 to 1."
        )
    grey = (values * np.float32(255 / white)).round().astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
