"""The text of a chat completion, whether it comes whole or as a stream of events."""

import json
import time
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPResponse
from typing import NamedTuple

from nemotron_h_vl.client.retries import TransientError


class Answer(NamedTuple):
    text: str
    finish_reason: str | None  # None if the client hung up


class BadAnswerError(OSError):
    """Asking again would give the same."""


def read_answer(response: HTTPResponse, should_stop: Callable[[str], bool] | None, timeout: float) -> Answer:
    """A proxy may collect a stream, and answer with the whole."""
    if should_stop and response.headers.get_content_type() == "text/event-stream":
        return _read_stream(response, should_stop, deadline=time.monotonic() + timeout)
    completion = json.load(response)
    match completion:
        case {"choices": [{"message": {"content": str() | None as text}, "finish_reason": str(reason)}]}:
            return Answer(text or "", reason)
    raise BadAnswerError(f"The server's answer is not a finished completion: {completion!s:.300}")


def _read_stream(response: HTTPResponse, should_stop: Callable[[str], bool], deadline: float) -> Answer:
    text = ""
    for line in response:
        if time.monotonic() > deadline:  # the socket's own timeout starts again with each event
            raise TimeoutError
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() in (b"", b"[DONE]"):
            continue
        piece, finish_reason = _read_event(json.loads(data)) if line.endswith(b"\n") else ("", None)
        text += piece
        if finish_reason or should_stop(text):
            return Answer(text, finish_reason)
    raise TransientError("The server's answer broke off before its end.")


def _read_event(event: object) -> Answer:
    match event:
        case {"error": {"code": int(code)} as error} if code < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise BadAnswerError(f"The server refused the request: {error!s:.500}")
        case {"error": error}:
            raise TransientError(f"The server failed in the middle of its answer: {error!s:.500}")
        case {"choices": []}:
            return Answer("", None)
        case {"choices": [{"delta": dict(delta)} as choice]} if isinstance(delta.get("content"), str | None):
            return Answer(delta.get("content") or "", choice.get("finish_reason"))
    raise BadAnswerError(f"The server's answer is not a part of a completion: {event!s:.300}")
