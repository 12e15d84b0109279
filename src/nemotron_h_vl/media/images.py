"""Turn whatever a caller has as an image into RGB values."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeAlias, cast

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError
from torch import Tensor

from nemotron_h_vl.media.files import FileSource, MediaFile, is_file_source
from nemotron_h_vl.media.image_arrays import channels_last, to_rgb
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.tiled import Kind, Tiled, is_tiled

# Pillow runs Ghostscript for the first, and can only recognise the second.
SKIPPED_FORMATS = ("EPS", "MPEG")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
TIFF_SUBFILE_TYPE = 254
TIFF_PREVIEW_OR_MASK = 0b101
PILLOW_LIMIT_LOCK = threading.RLock()

ImageSource: TypeAlias = Image.Image | np.ndarray | Tensor | FileSource
Images: TypeAlias = ImageSource | Tiled | Sequence["Images"] | None


def each_image(images: Images) -> Iterator[ImageSource]:
    """The images in one image, a list, a list of lists or a four-axis array."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        for item in cast(Sequence[Images], images):
            yield from each_image(item)
    elif images is not None:
        yield cast(ImageSource, images)


class Picture:
    """An image whose `size` is known and within the limit, before any of it is decoded. EXIF may yet turn it."""

    kind: Kind = "image"

    def __init__(self, source: ImageSource, limits: Limits) -> None:
        self.source: np.ndarray | Image.Image | MediaFile
        if isinstance(source, np.ndarray | Tensor):
            self.source = channels_last(source)
            height, width, _ = self.source.shape
            self.size = check_size(width, height, limits)
            return
        if isinstance(source, Image.Image):
            self.source = source
        elif is_file_source(source):
            self.source = MediaFile.of(source, limits)
        else:
            raise TypeError(f"An image is a PIL image, an array, a path, a URL or bytes, not {type(source).__name__}.")
        with self._opened() as image:
            self.size = check_size(image.width, image.height, limits)
            pages = _count_pages(image) if image.format == "TIFF" else 1
            if pages > 1:
                raise ValueError(
                    f"The TIFF has {pages} pages, and an image is one. Give each page as an image of its own: in "
                    "Python, PIL.ImageSequence.all_frames(PIL.Image.open(path))."
                )

    def read(self) -> np.ndarray:
        """(height, width, 3), as uint8 or as floats from 0 to 1."""
        if isinstance(self.source, np.ndarray):
            return to_rgb(self.source)
        with self._opened() as image:
            if image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
                warnings.warn(f"Only one frame of an animated {image.format} is used as an image.", stacklevel=1)
            width, height = self.size
            is_large = width * height > (Image.MAX_IMAGE_PIXELS or np.inf)
            with without_pillows_limit() if is_large else nullcontext():
                return np.asarray(as_shown(image))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if not isinstance(self.source, MediaFile):
            yield cast(Image.Image, self.source)
            return
        with self.source.reading("image"), identify(self.source) as image:
            if image is None:
                raise OSError("it is not an image in a format that Pillow reads")
            yield image


def open_images(images: Images, limits: Limits) -> list[Picture | Tiled]:
    return [image if is_tiled(image) else Picture(image, limits) for image in each_image(images)]


@contextmanager
def identify(file: MediaFile) -> Iterator[Image.Image | None]:
    """The file with only its header read, or None if it is no image."""
    has_heic = _load_plugins()
    formats = [name for name in Image.ID if name not in SKIPPED_FORMATS]
    with file.open() as stream:
        try:
            with without_pillows_limit():
                image = Image.open(stream, formats=formats)
        except UnidentifiedImageError:
            stream.seek(0)
            brand = stream.read(12)[8:]
            if brand in HEIC_BRANDS and not has_heic:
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
def without_pillows_limit() -> Iterator[None]:
    """Pillow's limit is global, and below a 200-megapixel photograph. `max_image_pixels` takes its place."""
    with PILLOW_LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _count_pages(tiff: Image.Image) -> int:
    """Previews and transparency masks are stored as pages, but do not count."""
    if not getattr(tiff, "is_animated", False):
        return 1
    current = tiff.tell()
    kinds = [page.tag_v2.get(TIFF_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(tiff)]  # type: ignore[attr-defined]
    tiff.seek(current)
    return sum(not kind & TIFF_PREVIEW_OR_MASK for kind in kinds)
