"""Turn whatever a caller has as an image into RGB values between 0 and 1."""

import io
import os
from urllib.request import urlopen

import numpy as np
import torch
from huggingface_hub import get_session
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

ImageSource = Image.Image | np.ndarray | Tensor | str | os.PathLike[str] | bytes
URL_TIMEOUT_SECONDS = 30


def read_pixels(source: ImageSource) -> Tensor:
    """Float32 (3, height, width)."""
    if isinstance(source, np.ndarray | Tensor):
        pixels = _array_pixels(source if isinstance(source, Tensor) else torch.from_numpy(source.copy()))
    else:
        pixels = torch.from_numpy(np.array(open_image(source))).permute(2, 0, 1).contiguous().float().div_(255)
    if not pixels.numel():
        raise ValueError(f"The image is empty: {pixels.shape[2]} x {pixels.shape[1]} pixels.")
    return pixels


def open_image(source: Image.Image | str | os.PathLike[str] | bytes) -> Image.Image:
    """An RGB image as a viewer would show it: upright, and on white where it is transparent."""
    if isinstance(source, Image.Image):
        return _as_shown(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"An image is a PIL image, an array, a path, a URL or bytes, not {type(source).__name__}.")
    try:
        with Image.open(_locate(source)) as image:
            return _as_shown(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        name = f"{len(source)} bytes" if isinstance(source, bytes) else repr(os.fspath(source)[:200])
        unknown = "not an image in a format that Pillow reads"
        reason = unknown if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", None)
        raise ValueError(f"Cannot read the image {name}: {reason or error}") from error


def _locate(source: str | os.PathLike[str] | bytes) -> io.BytesIO | str | os.PathLike[str]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, str) and source.startswith("data:"):
        return io.BytesIO(urlopen(source).read())
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        try:
            response = get_session().get(source, timeout=URL_TIMEOUT_SECONDS, follow_redirects=True)
            return io.BytesIO(response.raise_for_status().content)
        except Exception as error:  # the HTTP library, and so the error's class, depends on the hub's release
            raise OSError(str(error).partition("\n")[0]) from error
    return source


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip it to white
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _array_pixels(array: Tensor) -> Tensor:
    if array.ndim != 3 or (array.shape[0] == 3) == (array.shape[2] == 3):
        raise ValueError(
            f"An array of shape {tuple(array.shape)} is not clearly (height, width, 3) or (3, height, width). Pass a "
            "PIL image instead."
        )
    pixels = (array if array.shape[0] == 3 else array.permute(2, 0, 1)).contiguous().float()
    if array.dtype == torch.uint8:
        return pixels / 255
    if not array.is_floating_point() or not ((pixels >= 0) & (pixels <= 1)).all():
        raise ValueError(
            f"An image array holds uint8 values, or floats from 0 to 1. This one is {array.dtype}, from "
            f"{pixels.min():g} to {pixels.max():g}."
        )
    return pixels
