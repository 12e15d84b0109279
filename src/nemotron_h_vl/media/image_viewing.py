"""An image as a viewer shows it. `video_io` may import this file as a top-level module, so it imports no sibling."""

import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_shown(image: Image.Image) -> Image.Image:
    """A new RGB image, as a viewer would show this one: upright, and on white where it is transparent."""
    _load(image)
    is_16_bit = image.mode.startswith("I;16") or image.format == "PPM"
    tiff_tags = getattr(image, "tag_v2", {})
    white_is_zero = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    image = _upright_copy(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, is_16_bit)
        if white_is_zero:  # Pillow inverts only up to 8 bits
            image = ImageOps.invert(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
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


def _upright_copy(image: Image.Image) -> Image.Image:
    turn = None
    # Damaged EXIF data does not keep a viewer from showing a photograph. Pillow's exif_transpose fails on it.
    with suppress(SyntaxError, TypeError, ValueError, struct.error):
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        turn = UPRIGHT.get(orientation)
    upright = image.copy() if turn is None else image.transpose(turn)
    for key in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):  # or it would be turned again
        upright.info.pop(key, None)
    return upright


def _to_8_bits(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Pillow's own conversion of deep greyscale clips it. Mode I holds 8-bit or 16-bit values, and does not say."""
    values = np.asarray(image)
    if image.mode == "F":
        white = 1
    elif is_16_bit or values.max() > 255:
        white = 65535
    else:
        white = 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"Its values run from {values.min():g} to {values.max():g}, so black and white are not known. Scale "
            "them to 8 or 16 bits, or to floats from 0 to 1."
        )
    grey = (values * np.float32(255 / white)).round().astype(np.uint8)
    transparent = image.info.get("transparency")
    if transparent is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
