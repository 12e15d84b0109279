"""An error as a response, which reaches even a client that is still sending."""

import asyncio
import json
from contextlib import suppress

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from nemotron_h_vl.server.errors import ApiError

LINGER_SECONDS = 30


class Refusal(Response):
    """Sent at once, but completed only after the upload. Closing sooner would show the client a reset connection."""

    def __init__(self, error: ApiError, request: Request) -> None:
        super().__init__(json.dumps(error.body()), error.status, error.headers, "application/json")
        self.request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        await self._discard_upload()
        await send({"type": "http.response.body"})

    async def _discard_upload(self) -> None:
        """Starlette raises a RuntimeError if all of it has been read."""
        with suppress(ClientDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                async for _ in self.request.stream():
                    pass
