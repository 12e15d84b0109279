"""Frames on disk, and the two helpers that NVIDIA's video example imports.

That example imports this file as a top-level module, with its folder on `sys.path`.
"""

import base64
import io
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from importlib import import_module
from pathlib import Path

from PIL import Image
from transformers.video_utils import VideoMetadata

if __package__:
    from nemotron_h_vl.media.image_viewing import as_shown
else:
    as_shown = import_module("image_viewing").as_shown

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
        jpeg = io.BytesIO()
        as_shown(frame).save(jpeg, "JPEG")
        urls.append("data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode())
    if len(frames) < 2 or fps is None:
        return urls, VideoMetadata(total_num_frames=len(frames))
    if not fps > 0:
        raise ValueError(f"fps must be a number above 0, not {fps!r}.")
    return urls, VideoMetadata(total_num_frames=len(frames), fps=fps, duration=(len(frames) - 1) / fps)


def frame_paths(folder: Path) -> list[Path]:
    """Numbers in the names count as numbers. Hidden files, such as macOS's `._frame1.png`, are not frames."""
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    paths = [path for path in visible if path.suffix.lower() in FRAME_SUFFIXES]
    if not paths:
        raise ValueError(f"The folder {str(folder)!r} has no frames: no file ends in {', '.join(FRAME_SUFFIXES)}.")
    return sorted(paths, key=lambda path: (_words_and_numbers(path.stem), path.name))


def _words_and_numbers(name: str) -> list[str | Decimal]:
    parts = re.split(r"(\d+(?:\.\d+)?)", name)  # every second one is a number
    return [Decimal(part) if index % 2 else part.casefold() for index, part in enumerate(parts)]
