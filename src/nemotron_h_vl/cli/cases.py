"""A line of a file of cases -> a chat request that carries its own images and videos."""

import base64
from pathlib import Path

from nemotron_h_vl.client.openai import JsonObject
from nemotron_h_vl.media.files import MediaFile, is_url
from nemotron_h_vl.media.images import identify
from nemotron_h_vl.media.limits import Limits, positive_integer
from nemotron_h_vl.media.tiled import KINDS
from nemotron_h_vl.prompts.messages import read_chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS

KEYS = ("name", "messages", "tools", "max_tokens", "max_num_tiles")


def make_request(case: JsonObject, folder: Path, max_tokens: int, limits: Limits) -> JsonObject:
    """In OpenAI's form, with vLLM's field for the tile limit. Paths are relative to `folder`."""
    unknown = case.keys() - set(KEYS)
    if unknown:
        known = ", ".join(map(repr, KEYS))
        raise ValueError(f"a case has the keys {known}, and not {min(unknown)!r}.")
    messages = case.get("messages")
    if not isinstance(messages, list) or not messages:
        raise ValueError("a case needs 'messages', a list of one or more.")
    request = {
        "messages": [_with_data_urls(message, folder, limits) for message in messages],
        "max_tokens": positive_integer("max_tokens", case.get("max_tokens", max_tokens)),
    }
    if case.get("tools"):
        request["tools"] = case["tools"]
        request["tool_choice"] = "none"  # a server then needs no parser for calls
    if "max_num_tiles" in case:
        max_num_tiles = positive_integer("'max_num_tiles'", case["max_num_tiles"])
        request["mm_processor_kwargs"] = {"max_num_tiles": max_num_tiles}
    return request


def _with_data_urls(given: JsonObject, folder: Path, limits: Limits) -> JsonObject:
    chat = read_chat([given], MEDIA_OPTIONS)
    (message,) = chat.messages
    if not any(chat.sources(kind) for kind in KINDS):
        return message
    sources = {kind: iter(chat.sources(kind)) for kind in KINDS}
    parts = []
    for part in message["content"]:
        kind = part["type"]
        if kind in sources:
            url = _data_url(next(sources[kind], None), kind, folder, limits)
            parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
        else:
            parts.append(part)
    return message | {"content": parts}


def _data_url(source: object, kind: str, folder: Path, limits: Limits) -> str:
    if not isinstance(source, str):
        raise ValueError(f"each {kind} must be one file, named by a path or a URL.")
    if is_url(source, ("http://", "https://", "data:")):
        file = MediaFile(source, limits)
    else:
        file = MediaFile(folder / Path(source).expanduser(), limits)
    media_type = _media_type(file, kind)
    with file.open() as stream:
        content = base64.b64encode(stream.read()).decode()
    return f"data:{media_type};base64,{content}"


def _media_type(file: MediaFile, kind: str) -> str:
    """Servers tell a video's format by its content, and want only to know that it is not a list of JPEG frames."""
    if kind == "video":
        return "video/mp4"
    if kind == "audio":
        return "audio/wav"
    with file.reading("image"), identify(file) as image:
        return f"image/{image.format}".lower() if image else "image/png"
