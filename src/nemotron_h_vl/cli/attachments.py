"""Files named on the command line -> parts of a message, checked before any model is fetched."""

import os
from typing import Any

from nemotron_h_vl.media.files import MediaFile, UnreadableFileError
from nemotron_h_vl.media.images import Picture, identify
from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits
from nemotron_h_vl.media.video_files import UnknownFormatError
from nemotron_h_vl.media.video_io import FRAME_SUFFIXES
from nemotron_h_vl.nano.video_processing import Sampling, Video


def attach(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The content tells an image from a video, whatever the name ends in. A folder holds a video's frames."""
    limits = Limits(**{option: value for option, value in options.items() if option in LIMIT_NAMES})
    sampling = Sampling(limits, options.get("fps"), options.get("num_frames"))
    source: Any = name
    if not os.path.isdir(name):  # noqa: PTH112 (pathlib raises on a long data URL)
        source = MediaFile(name, limits)
        if _is_still(source):
            Picture(source, limits).read()
            return {"type": "image", "image": source}
    try:
        next(Video(source, None, sampling, limits).read())
    except UnreadableFileError as error:
        if isinstance(error.__cause__, UnknownFormatError):
            raise ValueError(f"Cannot read {source.name}: it is neither an image nor a video, or is cut off") from error
        raise
    return {"type": "video", "video": source}


def _is_still(file: MediaFile) -> bool:
    """A damaged file that is named as an image gets the complaint of the image reader."""
    with file.reading("image"), identify(file) as image:
        if image is None:
            return file.path is not None and file.path.suffix.lower() in FRAME_SUFFIXES
        return not (image.format == "GIF" and getattr(image, "is_animated", False))
