"""JSON to and from an OpenAI-compatible server."""

import json
import os
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

JsonObject = dict[str, Any]


class Client:
    """Without a `model`, it asks the server for the only one. A server's answer may have any shape: check it."""

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.netloc:
            raise ValueError(f"{url!r} is not a URL such as http://localhost:8000/v1.")
        self.url = url.rstrip("/")
        if not address.path.strip("/"):
            self.url += "/v1"
        self.timeout = timeout
        self.model = model or self._only_model()

    def complete(self, request: JsonObject) -> JsonObject:
        return self._call("chat/completions", request | {"model": self.model})

    def models(self) -> dict[str, str | None]:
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

    def _call(self, path: str, body: JsonObject | None = None) -> JsonObject:
        data = json.dumps(body).encode() if body else None
        request = Request(f"{self.url}/{path}", data)
        request.add_header("Content-Type", "application/json")
        api_key = os.environ.get("OPENAI_API_KEY")
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        try:
            with urlopen(request, timeout=self.timeout) as response:
                answer: JsonObject = json.load(response)
        except HTTPError as error:
            text = error.read().decode(errors="replace")
            reason = " ".join(text.split())[:500]
            raise OSError(f"{request.full_url} answered {error.code}: {reason}") from error
        except (HTTPException, OSError, ValueError) as error:
            raise OSError(f"{request.full_url} gave no answer in JSON: {getattr(error, 'reason', error)}") from error
        return answer
