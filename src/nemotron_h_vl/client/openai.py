"""JSON to and from an OpenAI-compatible server."""

import json
import os
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from socket import gaierror
from ssl import SSLCertVerificationError
from typing import Any, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from nemotron_h_vl.client.answers import Answer, BadAnswerError, read_answer
from nemotron_h_vl.client.retries import DEFAULT_RETRIES, RetryPolicy, ServerDownError, TransientError

JsonObject = dict[str, Any]
Result = TypeVar("Result")

TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # and every status from 500
WRONG_ADDRESS = (ConnectionRefusedError, gaierror, SSLCertVerificationError)
PROBE_TIMEOUT = 10  # seconds


class Client:
    """Without a `model`, it asks the server for the only one. A server's answer may have any shape: check it.

    Threads may share it. A request that fails for good raises OSError, or ServerDownError if others would fail too.
    """

    def __init__(self, url: str, model: str | None, timeout: float, retries: int = DEFAULT_RETRIES) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.netloc:
            raise ValueError(f"{url!r} is not a URL such as http://localhost:8000/v1.")
        self.url = url.rstrip("/")
        if not address.path.strip("/"):
            self.url += "/v1"
        self.timeout = timeout
        self._policy = RetryPolicy(retries, self._is_up)
        self._has_answered = False
        self.model = model or self._only_model()

    def complete(self, request: JsonObject) -> JsonObject:
        return self._call("chat/completions", request | {"model": self.model}, _read_json)

    def write(self, request: JsonObject, should_stop: Callable[[str], bool] | None = None) -> Answer:
        """The text of a completion. `should_stop` sees it grow, and may hang up, which makes the server stop too."""
        body = request | {"model": self.model}
        if should_stop:
            body["stream"] = True
        return self._call("chat/completions", body, lambda response: read_answer(response, should_stop, self.timeout))

    def models(self) -> dict[str, str | None]:
        """For each name, what vLLM or `serve` loaded under it. Other servers do not say."""
        listing = self._call("models", None, _read_json)
        try:
            return {str(model["id"]): model.get("root") for model in listing["data"]}
        except (LookupError, TypeError) as error:
            raise ValueError(f"{self.url}/models is not a list of models: {listing!s:.300}") from error

    def _only_model(self) -> str:
        names = list(self.models())
        if len(names) != 1:
            raise ValueError(f"{self.url} serves {len(names)} models {names}. Name one with served_model_name.")
        return names[0]

    def _call(self, path: str, body: JsonObject | None, read: Callable[[HTTPResponse], Result]) -> Result:
        request = self._request(path, body)
        return self._policy.run(lambda: self._send(request, read, self.timeout))

    def _is_up(self) -> bool:
        try:
            self._send(self._request("models", None), HTTPResponse.read, PROBE_TIMEOUT)
        except OSError as error:
            return not isinstance(error, ServerDownError | TimeoutError | TransientError)
        return True

    def _request(self, path: str, body: JsonObject | None) -> Request:
        data = json.dumps(body).encode() if body else None
        request = Request(f"{self.url}/{path}", data)
        request.add_header("Content-Type", "application/json")
        api_key = os.environ.get("OPENAI_API_KEY")
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        return request

    def _send(self, request: Request, read: Callable[[HTTPResponse], Result], timeout: float) -> Result:
        """One attempt. The kind of its error says whether to make another."""
        try:
            with urlopen(request, timeout=timeout) as response:
                self._has_answered = True
                return read(response)
        except (BadAnswerError, TransientError):
            raise
        except HTTPError as error:
            self._has_answered = True
            raise _refusal(request, error) from error
        except (HTTPException, OSError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            message = f"{request.full_url} gave no answer: {cause}"
            if isinstance(cause, TimeoutError):
                raise TimeoutError(f"{request.full_url} gave no answer in {timeout:g} seconds.") from error
            if isinstance(cause, WRONG_ADDRESS) and not self._has_answered:
                raise ServerDownError(message) from error
            raise TransientError(message) from error
        except ValueError as error:
            raise OSError(f"{request.full_url} gave no answer in JSON: {error}") from error


def _read_json(response: HTTPResponse) -> JsonObject:
    answer: JsonObject = json.load(response)
    return answer


def _refusal(request: Request, error: HTTPError) -> OSError:
    try:
        with error:
            text = error.read().decode(errors="replace")
    except (HTTPException, OSError):
        text = error.reason
    reason = " ".join(text.split())[:500]
    message = f"{request.full_url} answered {error.code}: {reason}"
    if error.code in TRY_LATER or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return TransientError(message, error.headers.get("Retry-After"))
    return OSError(message)
