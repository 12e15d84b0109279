"""A line of a file of cases -> a chat request that carries its own images and videos."""

import base64
from pathlib import Path
from typing import Any

from nemotron_h_vl.media.files import MediaFile, is_url
from nemotron_h_vl.media.images import identify
from nemotron_h_vl.media.limits import Limits, positive_integer
from nemotron_h_vl.prompts.messages import read_chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS

KEYS = ("name", "messages", "tools", "max_tokens", "max_num_tiles")


def make_request(case: dict[str, Any], folder: Path, max_tokens: int, limits: Limits) -> dict[str, Any]:
    """In OpenAI's form, with vLLM's field for the tile limit. Paths are relative to `folder`."""
    if unknown := sorted(case.keys() - set(KEYS)):
        raise ValueError(f"a case has the keys {', '.join(map(repr, KEYS))}, and not {unknown[0]!r}.")
    if not isinstance(case.get("messages"), list) or not case["messages"]:
        raise ValueError("a case needs 'messages', a list of one or more.")
    request = {
        "messages": [_with_data_urls(message, folder, limits) for message in case["messages"]],
        "max_tokens": positive_integer("max_tokens", case.get("max_tokens", max_tokens)),
    }
    if case.get("tools"):
        request |= {"tools": case["tools"], "tool_choice": "none"}  # a server then needs no parser for calls
    if "max_num_tiles" in case:
        request["mm_processor_kwargs"] = {"max_num_tiles": positive_integer("'max_num_tiles'", case["max_num_tiles"])}
    return request


def _with_data_urls(given: Any, folder: Path, limits: Limits) -> dict[str, Any]:
    (message,), images, videos = read_chat([given], MEDIA_OPTIONS)
    if not (images or videos):
        return message
    sources, parts = {"image": iter(images), "video": iter(videos)}, []
    for part in message["content"]:
        if (kind := part["type"]) in sources:
            url = _data_url(next(sources[kind], None), kind, folder, limits)
            part = {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
        parts.append(part)
    return message | {"content": parts}


def _data_url(source: Any, kind: str, folder: Path, limits: Limits) -> str:
    if not isinstance(source, str):
        raise ValueError(f"each {kind} must be one file, named by a path or a URL.")
    is_path = not is_url(source, ("http://", "https://", "data:"))
    file = MediaFile(folder / Path(source).expanduser() if is_path else source, limits)
    with file.open() as stream:
        return f"data:{_media_type(file, kind)};base64,{base64.b64encode(stream.read()).decode()}"


def _media_type(file: MediaFile, kind: str) -> str:
    """Servers tell a video's format by its content, and want only to know that it is not a list of JPEG frames."""
    if kind == "video":
        return "video/mp4"
    with file.reading("image"), identify(file) as image:
        return f"image/{image.format}".lower() if image else "image/png"
