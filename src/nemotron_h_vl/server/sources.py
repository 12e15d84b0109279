"""Which images, videos and sounds a request may name. By default it has to carry them itself."""

import os
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from nemotron_h_vl.media.files import is_data_url, is_url
from nemotron_h_vl.server.errors import ApiError
from nemotron_h_vl.server.settings import Settings


def allowed_source(url: str, settings: Settings) -> str | Path:
    """What the processor is to read."""
    if is_data_url(url):
        return url
    if is_url(url):
        if not settings.allow_urls:
            raise _refusal(url, "this server fetches no URLs", "--allow-urls")
        return url
    if not settings.allowed_folders:
        raise _refusal(url, "this server reads no local files", "--allow-folder")
    return _file_in_allowed_folder(url, settings)


def _file_in_allowed_folder(url: str, settings: Settings) -> Path:
    """One message for every refusal, so that it does not tell what exists outside the folders."""
    name = url2pathname(urlsplit(url).path) if is_url(url, ("file:",)) else url
    path = Path(os.path.realpath(name))
    is_inside = any(path.is_relative_to(folder.resolve()) for folder in settings.allowed_folders)
    # Not a folder of frames, whose files could be links that lead outside.
    if not is_inside or not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a long name)
        raise _refusal(url, "it is not a file in an allowed folder", "another --allow-folder")
    return path


def _refusal(url: str, reason: str, flag: str) -> ApiError:
    message = f"Cannot read {url[:200]!r}: {reason}. Send the file as a data URL, or start the server with {flag}."
    return ApiError(HTTPStatus.BAD_REQUEST, message, param="messages")
