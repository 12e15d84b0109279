"""What a request has to pass before its body is parsed."""

import secrets
from http import HTTPStatus

from fastapi import Request
from starlette.requests import ClientDisconnect

from nemotron_h_vl.server.errors import CLIENT_LEFT, ApiError
from nemotron_h_vl.server.settings import Settings, is_loopback


class Guards:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    async def check_host(self, request: Request) -> None:
        """A web page can reach loopback under its own site's name, by pointing that name here."""
        allowed = [name.lower() for name in self.settings.allowed_hosts]
        if not allowed and not is_loopback(self.settings.host):
            return
        name = _without_port(request.headers.get("Host", "")).lower()
        if not is_loopback(name) and name not in allowed:
            message = f"The Host {name[:100]!r} is not this server's. To accept it, start the server with --allow-host."
            raise ApiError(HTTPStatus.FORBIDDEN, message, code="foreign_host")

    async def check_key(self, request: Request) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode("latin-1"), self.settings.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")

    async def read_body(self, request: Request) -> bytes:
        """A browser lets any page post a form or plain text to any address, but not JSON."""
        media_type = request.headers.get("Content-Type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise ApiError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send the header 'Content-Type: application/json'.")
        self._check_size(int(request.headers.get("Content-Length", 0)))
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._check_size(len(body))
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "The client left before it had sent its request.") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        limit = self.settings.max_body_bytes
        if size > limit:
            message = f"The body has at least {size:,} bytes, and the limit is {limit:,}. Raise --max-body-bytes."
            raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message, code="request_too_large")


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address
        return host[1:].partition("]")[0]
    return host.partition(":")[0]
