"""Files named on the command line -> parts of a message, checked before any model is fetched."""

import os

from nemotron_h_vl.cli.arguments import Options, only_limits
from nemotron_h_vl.media.files import MediaFile, UnreadableFileError
from nemotron_h_vl.media.images import Picture, identify
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_decoder import UnknownFormatError
from nemotron_h_vl.media.video_io import FRAME_SUFFIXES
from nemotron_h_vl.media.video_sampling import Sampling
from nemotron_h_vl.media.videos import Video


def attach(name: str, options: Options) -> dict[str, str | MediaFile]:
    """The content tells an image from a video, whatever the name ends in. A folder holds a video's frames."""
    limits = Limits(**only_limits(options))
    sampling = Sampling(limits, options.get("fps"), options.get("num_frames"))
    if os.path.isdir(name):  # noqa: PTH112 (pathlib raises on a long data URL)
        _read_first_frame(name, sampling, limits)
        return {"type": "video", "video": name}

    file = MediaFile(name, limits)
    if _is_still(file):
        Picture(file, limits).read()
        return {"type": "image", "image": file}
    try:
        _read_first_frame(file, sampling, limits)
    except UnreadableFileError as error:
        if isinstance(error.__cause__, UnknownFormatError):
            raise ValueError(f"Cannot read {file.name}: it is neither an image nor a video, or is cut off") from error
        raise
    return {"type": "video", "video": file}


def _read_first_frame(source: str | MediaFile, sampling: Sampling, limits: Limits) -> None:
    video = Video(source, None, sampling, limits)
    next(video.read())


def _is_still(file: MediaFile) -> bool:
    """A damaged file that is named as an image gets the complaint of the image reader."""
    with file.reading("image"), identify(file) as image:
        if image is None:
            return file.path is not None and file.path.suffix.lower() in FRAME_SUFFIXES
        is_animated_gif = image.format == "GIF" and getattr(image, "is_animated", False)
        return not is_animated_gif
