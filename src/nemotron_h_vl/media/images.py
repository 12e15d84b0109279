"""Turn whatever a caller has as an image into RGB values."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError
from torch import Tensor

from nemotron_h_vl.media.files import MediaFile, is_file_source
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.limits import Limits

# Pillow runs Ghostscript for the first, and can only recognise the second.
SKIPPED_FORMATS = ("EPS", "MPEG")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
TIFF_SUBFILE_TYPE, TIFF_PREVIEW_OR_MASK = 254, 0b101
PILLOW_LIMIT_LOCK = threading.RLock()


def each_image(images: Any) -> Iterator[Any]:
    """The images in one image, a list, a list of lists or a four-axis array."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        for item in images:
            yield from each_image(item)
    elif images is not None:
        yield images


class Picture:
    """An image whose `size` is known and within the limit, before any of it is decoded. EXIF may yet turn it."""

    def __init__(self, source: Any, limits: Limits) -> None:
        self.limits = limits
        if isinstance(source, np.ndarray | Tensor):
            source = _channels_last(source)
        elif is_file_source(source):
            source = MediaFile.of(source, limits)
        elif not isinstance(source, Image.Image):
            raise TypeError(f"An image is a PIL image, an array, a path, a URL or bytes, not {type(source).__name__}.")
        self.source: np.ndarray | Image.Image | MediaFile = source
        if isinstance(source, np.ndarray):
            self.size = check_size(source.shape[1], source.shape[0], limits)
            return
        with self._opened() as image:
            self.size = check_size(image.width, image.height, limits)
            if image.format == "TIFF" and (pages := _count_pages(image)) > 1:
                raise ValueError(
                    f"The TIFF has {pages} pages, and an image is one. Give each page as an image of its own: in "
                    "Python, PIL.ImageSequence.all_frames(PIL.Image.open(path))."
                )

    def read(self) -> np.ndarray:
        """(height, width, 3), as uint8 or as floats from 0 to 1."""
        if isinstance(self.source, np.ndarray):
            return _to_rgb(self.source)
        with self._opened() as image:
            if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
                warnings.warn(f"Only one frame of an animated {image.format} is used as an image.", stacklevel=1)
            is_large = self.size[0] * self.size[1] > (Image.MAX_IMAGE_PIXELS or np.inf)
            with _without_pillows_limit() if is_large else nullcontext():
                return np.asarray(as_shown(image))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        if not isinstance(self.source, MediaFile):
            yield self.source
            return
        with self.source.reading("image"), identify(self.source) as image:
            if image is None:
                raise OSError("it is not an image in a format that Pillow reads")
            yield image


@contextmanager
def identify(file: MediaFile) -> Iterator[Image.Image | None]:
    """The file with only its header read, or None if it is no image."""
    has_heic = _load_plugins()
    with file.open() as stream:
        try:
            with _without_pillows_limit():
                image = Image.open(stream, formats=[name for name in Image.ID if name not in SKIPPED_FORMATS])
        except UnidentifiedImageError:
            stream.seek(0)
            if stream.read(12)[8:] in HEIC_BRANDS and not has_heic:
                raise OSError("HEIC needs pillow-heif: pip install pillow-heif") from None
            image = None
        yield image


def check_size(width: int, height: int, limits: Limits) -> tuple[int, int]:
    if not width or not height:
        raise ValueError(f"The image is empty: {width} x {height} pixels.")
    limits.enforce("max_image_pixels", width * height, f"{width} x {height} is {width * height:,} pixels")
    return width, height


@functools.cache
def _load_plugins() -> bool:
    """Returns whether Pillow now reads HEIC."""
    Image.init()
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ImportError:
        return False
    return True


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Pillow's limit is global, and below a 200-megapixel photograph. `max_image_pixels` takes its place."""
    with PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _count_pages(tiff: Any) -> int:
    if not getattr(tiff, "is_animated", False):
        return 1
    current = tiff.tell()
    kinds = [page.tag_v2.get(TIFF_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(tiff)]  # type: ignore[attr-defined]
    tiff.seek(current)
    return sum(not kind & TIFF_PREVIEW_OR_MASK for kind in kinds)


def _channels_last(array: np.ndarray | Tensor) -> np.ndarray:
    """(height, width, channels). An axis of 3 at one end is the channels; failing that, one of 1 or 4."""
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 2:
        return array[..., None]
    for counts in ((3,), (1, 4)) if array.ndim == 3 else ():
        first, last = array.shape[0] in counts, array.shape[2] in counts
        if first != last:
            return array.transpose(1, 2, 0) if first else array
        if first:
            break
    raise ValueError(
        f"An array of shape {array.shape} is not clearly (height, width, channels) or (channels, height, width), "
        "with 1, 3 or 4 channels. Pass a PIL image instead."
    )


def _to_rgb(array: np.ndarray) -> np.ndarray:
    if array.dtype.type == np.uint16:
        array = (array / np.float32(257)).round().astype(np.uint8)
    elif array.dtype == bool:
        array = array * np.uint8(255)
    elif array.dtype != np.uint8 and not (array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1):
        raise ValueError(
            f"An image array holds uint8 or uint16 values, or floats from 0 to 1. This one is {array.dtype}, from "
            f"{array.min():g} to {array.max():g}."
        )
    if array.shape[2] != 4:
        return np.broadcast_to(array, (*array.shape[:2], 3))
    if array.dtype == np.uint8:
        return np.asarray(as_shown(Image.fromarray(array)))
    on_white: np.ndarray = 1 - (1 - array[..., :3]) * array[..., 3:]
    return on_white
