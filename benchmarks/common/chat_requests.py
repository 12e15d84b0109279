"""Requests to `nemotron-h-vl serve`, on a bare connection that costs little and can be dropped at any point."""

import base64
import io
import json
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

PATH = "/v1/chat/completions"


def question_on(image: Image.Image, text: str) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": content}


def post(url: str, body: dict[str, Any] | bytes, claimed_length: int | None = None) -> HTTPConnection:
    """Does not wait for the response."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(claimed_length or len(content))}
    connection = HTTPConnection(urlsplit(url).netloc, timeout=3600)
    connection.request("POST", PATH, content, headers)
    return connection


def chunks_of(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    if response.status != 200:
        raise RuntimeError(f"The server answered {response.status}: {response.read()!r}")
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
