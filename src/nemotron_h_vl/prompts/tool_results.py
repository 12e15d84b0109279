"""Find media in a tool's result, which the template would otherwise write out as JSON, base64 and all."""

import re
from collections.abc import Mapping

MEDIA_DATA_URL = re.compile(r"data:(image|video|audio)/[^,]*;base64,")
MEDIA_KIND = re.compile("image|video|audio")  # as in image, image_url, input_audio and image/png
KIND_KEYS = ("type", "mimeType", "mime_type", "media_type")
BYTES_KEYS = ("data", "blob", "base64")  # of MCP, Anthropic and transformers


def embedded_media(result: object) -> str | None:
    """The kind of the first image, video or sound whose bytes are anywhere inside. A link to one is only data."""
    if isinstance(result, Mapping):
        kind = _kind_with_bytes(result)
        if kind:
            return kind
        result = list(result.values())
    if not isinstance(result, list | tuple):
        return None
    for item in result:
        url = MEDIA_DATA_URL.match(item) if isinstance(item, str) else None
        kind = url[1] if url else embedded_media(item)
        if kind:
            return kind
    return None


def _kind_with_bytes(fields: Mapping[str, object]) -> str | None:
    has_bytes = any(isinstance(fields.get(key), str | bytes) for key in BYTES_KEYS)
    if not has_bytes and not str(fields.get("url")).startswith("data:"):
        return None
    for key in KIND_KEYS:
        name = fields.get(key)
        found = MEDIA_KIND.match(name.removeprefix("input_")) if isinstance(name, str) else None
        if found:
            return found[0]
    return None
