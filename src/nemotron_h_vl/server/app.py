"""The routes."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from nemotron_h_vl.server.engine import Engine
from nemotron_h_vl.server.errors import CLIENT_LEFT, ApiError, as_api_error
from nemotron_h_vl.server.guards import Guards
from nemotron_h_vl.server.jobs import Job, JobQueue
from nemotron_h_vl.server.pieces import Piece
from nemotron_h_vl.server.refusals import Refusal
from nemotron_h_vl.server.requests import read_request
from nemotron_h_vl.server.responses import Completion, JsonObject

logger = logging.getLogger(__name__)


class Routes:
    def __init__(self, engine: Engine, queue: JobQueue, guards: Guards) -> None:
        self.engine = engine
        self.queue = queue
        self.guards = guards
        self.name = engine.settings.model_name
        self.created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    async def health(self) -> Response:
        return _json({"status": "ok", "requests": len(self.queue.jobs), "cache_bytes": self.engine.pool.size})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._model_card())

    async def chat_completions(self, http: Request) -> Response:
        self.queue.check_room()  # before a body takes memory
        request = read_request(await self.guards.read_body(http))
        self._check_name(request.model or self.name)
        completion = Completion(request, self.name)
        job = self.queue.add(partial(self.engine.answer, request))
        watcher = asyncio.create_task(self._end_when_client_leaves(http, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        pieces = job.pieces()
        if request.stream:
            first = await anext(pieces)  # until then, an error can still have a status
            events = _events(completion, first, pieces)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        received = [piece async for piece in pieces]
        completion.log(received)
        return _json(completion.whole(received))

    async def _end_when_client_leaves(self, http: Request, job: Job) -> None:
        """After the body, the only message is "disconnect". It also comes once the response is complete."""
        await http.receive()
        self.queue.end(job, ApiError(CLIENT_LEFT, "The client left."))

    def _check_name(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name[:200]!r}. This server has {self.name!r}."
            raise ApiError(HTTPStatus.NOT_FOUND, message, param="model", code="model_not_found")

    def _model_card(self) -> JsonObject:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "nemotron-h-vl"}
        return card | {"root": self.engine.settings.model_root, "max_model_len": self.engine.context_length}


def make_app(engine: Engine, queue: JobQueue) -> FastAPI:
    guards = Guards(engine.settings)
    routes = Routes(engine, queue, guards)
    api = APIRouter(prefix="/v1", dependencies=[Depends(guards.check_key)])
    api.add_api_route("/models", routes.models)
    api.add_api_route("/models/{name:path}", routes.model)
    api.add_api_route("/chat/completions", routes.chat_completions, methods=["POST"])

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(guards.check_host)])
    app.add_api_route("/health", routes.health)
    app.include_router(api)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _events(completion: Completion, first: Piece, rest: AsyncIterator[Piece]) -> AsyncIterator[str]:
    endings = []
    yield _event(completion.chunk(first))
    try:
        async for piece in rest:
            yield _event(completion.chunk(piece))
            if piece.reply is not None:
                endings.append(piece)
    except ApiError as error:
        logger.info("%d  %s", error.status, error)
        yield _event(error.body())
        return
    completion.log(endings)
    if completion.request.stream_options.include_usage:
        yield _event(completion.usage_chunk(endings))
    yield "data: [DONE]\n\n"


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        error = ApiError(error.status_code, f"There is no {http.method} {http.scope['path']!r:.100}, only {routes}.")
    refusal = as_api_error(error)
    logger.info("%d  %s", refusal.status, refusal)
    return Refusal(refusal, http)


def _json(content: JsonObject) -> Response:
    """In ASCII, which also holds the half of a surrogate pair that a model may write into a tool's arguments."""
    return Response(json.dumps(content), media_type="application/json")


def _event(content: JsonObject) -> str:
    return f"data: {json.dumps(content)}\n\n"
