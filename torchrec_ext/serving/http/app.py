"""The routes, their status codes and their OpenAPI description."""

import logging
from concurrent.futures import Executor
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from torchrec_ext.errors import UserError
from torchrec_ext.serving.http import messages
from torchrec_ext.serving.http.batcher import Batcher, BatchHandler, OverloadedError
from torchrec_ext.serving.http.export_watcher import ExportWatcher
from torchrec_ext.serving.http.handlers import Handlers
from torchrec_ext.serving.http.metrics import Metrics
from torchrec_ext.serving.http.settings import ServerSettings

logger = logging.getLogger(__name__)

_MAX_DETAIL_LENGTH = 2000
_ERROR_DESCRIPTIONS = {
    400: "The body is not JSON.",
    413: "The body exceeds --max-body-mb.",
    422: "A field is invalid, or exceeds a limit.",
    503: "Too many requests are pending.",
}


class _BatchedEndpoint:
    """Passes bodies to the worker unparsed, so that a queued request takes only its own size."""

    def __init__(
        self,
        path: str,
        handler: BatchHandler,
        executor: Executor,
        settings: ServerSettings,
        metrics: Metrics,
    ) -> None:
        self._path, self._settings, self._metrics = path, settings, metrics
        self._batcher = Batcher(handler, executor, settings.max_pending_requests)
        self._latency = metrics.latency.labels(path)
        metrics.pending.labels(path).set_function(self._batcher.get_pending_count)

    async def respond(self, request: Request) -> Response:
        with self._latency.time():
            try:
                body = await self._batcher.submit(await self._read_body(request))
                response = Response(body, media_type="application/json")
            except Exception as error:
                response = _build_error_response(error)
        self._metrics.requests.labels(self._path, response.status_code).inc()
        return response

    async def _read_body(self, request: Request) -> bytes:
        max_bytes, body = self._settings.max_body_bytes, bytearray()
        if int(request.headers.get("content-length", 0)) <= max_bytes:
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    break
            else:
                return bytes(body)
        limit = self._settings.max_body_mb
        raise HTTPException(413, f"the body exceeds the limit of {limit} MiB (--max-body-mb)")


def create_app(
    watcher: ExportWatcher, executor: Executor, settings: ServerSettings, metrics: Metrics
) -> FastAPI:
    """Returns the application. Models run on ``executor``, and never on the event loop."""
    app = FastAPI(title="torchrec-ext", version=version("torchrec-ext"), redoc_url=None)
    handlers = Handlers(watcher, settings, metrics)
    app.add_api_route(
        "/score",
        _BatchedEndpoint("/score", handlers.score_batch, executor, settings, metrics).respond,
        name="score_candidates",
        **_describe_route(messages.ScoreRequest, messages.ScoreResponse),
    )
    app.add_api_route(
        "/retrieve",
        _BatchedEndpoint("/retrieve", handlers.retrieve_batch, executor, settings, metrics).respond,
        name="retrieve_items",
        description="For a model with model.towers.",
        **_describe_route(messages.RetrieveRequest, messages.RetrieveResponse),
    )

    @app.get("/health")
    async def get_health() -> messages.HealthResponse:
        export = watcher.current
        return messages.HealthResponse(
            export=export.id,
            reload_error=watcher.error,
            tasks=list(export.scorer.tasks),
            history_columns=list(export.scorer.history_columns),
            candidate_columns=list(export.scorer.candidate_columns),
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _describe_route(
    request_type: type[BaseModel], response_type: type[BaseModel]
) -> dict[str, Any]:
    content = {"application/json": {"schema": request_type.model_json_schema()}}
    return {
        "methods": ["POST"],
        "response_model": response_type,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {
            status: {"description": description, "model": messages.ErrorResponse}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
    }


def _build_error_response(error: Exception) -> Response:
    detail, headers = str(error), {}
    match error:
        case HTTPException():
            status, detail = error.status_code, error.detail
        case messages.InvalidJsonError() | ClientDisconnect():
            status = 400
        case UserError():
            status = 422
        case OverloadedError():
            status, headers = 503, {"Retry-After": "1"}
        case _:
            logger.error("A request failed.", exc_info=error)
            status, detail = 500, "internal error; the server's log has the cause"
    return JSONResponse({"detail": detail[:_MAX_DETAIL_LENGTH]}, status, headers)
