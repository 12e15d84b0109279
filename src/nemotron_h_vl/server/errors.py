"""Failures, with the status and the body that OpenAI gives them."""

import logging
from http import HTTPStatus
from typing import Any

from jinja2 import TemplateError

from nemotron_h_vl.checkpoints.exhaustion import is_out_of_memory

logger = logging.getLogger(__name__)

BAD_INPUT = (TemplateError, TypeError, ValueError)  # as the processor and `Conversation` refuse it
TOO_LONG = ("max_prompt_tokens", "max_position_embeddings")  # the limits that such a refusal names
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
CLIENT_LEFT = 499  # as nginx logs it; nobody receives it


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = HEADERS.get(status)

    def body(self) -> dict[str, Any]:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        kind = "server_error" if is_ours else TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    """A new exception, without the traceback, whose frames hold the request's tensors."""
    if isinstance(error, ApiError):
        return ApiError(error.status, str(error), param=error.param, code=error.code)
    if is_out_of_memory(error):
        message = "The server ran out of memory, and has dropped its caches. Try again, or send less."
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message, code="out_of_memory")
    if isinstance(error, BAD_INPUT):
        code = "context_length_exceeded" if any(limit in str(error) for limit in TOO_LONG) else None
        return ApiError(HTTPStatus.BAD_REQUEST, str(error), code=code)
    logger.error("A request failed.", exc_info=error)
    return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed inside the server. Its log has the details.")
