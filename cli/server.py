"""Ask an OpenAI-compatible server for greedy tokens and their log-probabilities."""

import json
import os
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

# The penalties are named because a server takes its defaults from the checkpoint.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": True}
# vLLM's own fields. A server that ignores them gives tokens as text, and only the prompt's length.
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
Token = int | str


class Step(NamedTuple):
    token: Token
    top: dict[Token, float]


class Answer(NamedTuple):
    prompt_tokens: int
    prompt_token_ids: list[int] | None
    steps: list[Step]


class Server:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.netloc:
            raise ValueError(f"{url!r} is not a URL such as http://localhost:8000/v1.")
        self.url, self.timeout = url.rstrip("/") + ("" if address.path.strip("/") else "/v1"), timeout
        self.model = model or self._only_model()

    def ask(self, request: dict[str, Any], top: int) -> Answer:
        body = request | GREEDY | WITH_IDS | {"model": self.model, "top_logprobs": top}
        return read_answer(self._call("chat/completions", body))

    def _only_model(self) -> str:
        names = [str(model["id"]) for model in self._call("models").get("data", ())]
        if len(names) != 1:
            raise ValueError(f"{self.url} serves {len(names)} models {names}. Name one with --served-model-name.")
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


def read_answer(completion: Any) -> Answer:
    """Where several of a step's tokens have the same text, the likeliest counts."""
    try:
        steps = [
            Step(_token(step), {_token(each): each["logprob"] for each in reversed(step["top_logprobs"])})
            for step in completion["choices"][0]["logprobs"]["content"]
        ]
        return Answer(completion["usage"]["prompt_tokens"], completion.get("prompt_token_ids"), steps)
    except (LookupError, TypeError) as error:
        raise ValueError(f"The server's answer lacks log-probabilities or token counts: {completion!s:.300}") from error


def _token(entry: dict[str, Any]) -> Token:
    text: str = entry["token"]
    return int(text.removeprefix("token_id:")) if text.startswith("token_id:") else text
