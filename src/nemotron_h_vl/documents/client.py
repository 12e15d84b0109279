"""JSON to and from an OpenAI-compatible server."""

import json
import os
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen


class Client:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.netloc:
            raise ValueError(f"{url!r} is not a URL such as http://localhost:8000/v1.")
        self.url, self.timeout = url.rstrip("/") + ("" if address.path.strip("/") else "/v1"), timeout
        self.model = model or self._only_model()

    def complete(self, request: dict[str, Any]) -> Any:
        return self._call("chat/completions", request | {"model": self.model})

    def models(self) -> dict[str, Any]:
        """For each name, what vLLM loaded under it. Other servers do not say."""
        listing = self._call("models")
        try:
            return {str(model["id"]): model.get("root") for model in listing["data"]}
        except (LookupError, TypeError) as error:
            raise ValueError(f"{self.url}/models is not a list of models: {listing!s:.300}") from error

    def _only_model(self) -> str:
        names = list(self.models())
        if len(names) != 1:
            raise ValueError(f"{self.url} serves {len(names)} models {names}. Name one with served_model_name.")
        return names[0]

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        request = Request(f"{self.url}/{path}", json.dumps(body).encode() if body else None)
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=self.timeout) as response:
                return json.load(response)
        except HTTPError as error:
            reason = " ".join(error.read().decode(errors="replace").split())[:500]
            raise OSError(f"{request.full_url} answered {error.code}: {reason}") from error
        except (HTTPException, OSError, ValueError) as error:
            raise OSError(f"{request.full_url} gave no answer in JSON: {getattr(error, 'reason', error)}") from error
