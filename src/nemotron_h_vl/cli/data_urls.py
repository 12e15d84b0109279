"""An image or a video as a part of a message that carries it, in OpenAI's form."""

import base64
import io

from PIL import ExifTags, Image

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.images import Picture, identify
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.prompts.messages import Part


def embedded_part(kind: str, source: MediaFile | Image.Image, limits: Limits) -> Part:
    if isinstance(source, Image.Image):
        url = _png_url(as_shown(source))
    elif kind == "image":
        url = _image_url(source, limits)
    else:  # servers tell the format by the content, and want only to know that it is not a list of JPEG frames
        url = _file_url(source, f"{kind}/mp4")
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _image_url(file: MediaFile, limits: Limits) -> str:
    """A server may not read HEIC, or turn and flatten an image as we do. So all but a plain JPEG go as their pixels."""
    rgb = Picture(file, limits).read()  # which also finds any damage
    with identify(file) as image:
        is_jpeg = image is not None and image.format == "JPEG" and image.mode == "RGB"
        is_plain = image is not None and is_jpeg and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return _file_url(file, "image/jpeg") if is_plain else _png_url(Image.fromarray(rgb))


def _png_url(image: Image.Image) -> str:
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return _data_url(png.getvalue(), "image/png")


def _file_url(file: MediaFile, media_type: str) -> str:
    with file.open() as stream:
        return _data_url(stream.read(), media_type)


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
