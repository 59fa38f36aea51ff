"""The ASGI application: the routes, a worker's lifetime, and every error as a problem."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

import pcir
from pcir_serving import errors
from pcir_serving.api import routes
from pcir_serving.api.middleware import RecordExchanges
from pcir_serving.inference.models import title
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import ProblemDetails
from pcir_serving.settings import Settings
from pcir_serving.worker import open_worker, worker_of

logger = logging.getLogger(__name__)


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        # FastAPI would list a model only under application/json, which problems are not.
        schema = super().openapi()
        schema["components"]["schemas"]["ProblemDetails"] = ProblemDetails.model_json_schema()
        return schema


class _ShedLoad:
    """Answers 429 ahead of routing and validation, which a flooded server has no time for."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        [self._route] = (r for r in routes.api.routes if getattr(r, "name", None) == "score")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (scope.get("method"), scope.get("path")) == ("POST", "/v1/score"):
            request = Request(scope)
            try:
                worker_of(request).capacity.check(patches=1)
            except errors.Overloaded as problem:
                scope["route"] = self._route  # For the metrics and the log.
                app = await _on_problem(request, problem)
        await app(scope, receive, send)


def create_app() -> FastAPI:
    """Reads no settings and loads no model until it is started."""
    app = _Application(
        title="pcir",
        summary="Anomaly detection for histology. Research software, not a medical device.",
        version=pcir.__version__,
        lifespan=_lifespan,
        openapi_url=None,  # Ours needs a key, and FastAPI's pages load scripts from other hosts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            errors.Problem: _on_problem,
            RequestValidationError: _on_invalid_parameter,
            404: _on_unknown_path,
            405: _on_wrong_method,
        },
    )
    app.include_router(routes.api)
    app.include_router(routes.public)
    app.add_middleware(_ShedLoad)
    app.add_middleware(RecordExchanges)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    parent = os.getppid()
    async with open_worker(Settings.of()) as worker:
        app.state.worker = worker
        gc.freeze()  # Or each full collection walks every imported module, and stalls requests.
        serving = title(worker.deployments.current.scorer)
        logger.info("Worker %d is ready: %s.", os.getpid(), serving)
        watch = asyncio.create_task(_stop_with_parent(parent))
        yield
        watch.cancel()


async def _stop_with_parent(parent: int) -> None:
    """The workers of a killed supervisor would otherwise hold its port for ever."""
    while os.getppid() == parent:
        await asyncio.sleep(1)
    signal.raise_signal(signal.SIGTERM)


async def _on_problem(_: Request, problem: errors.Problem) -> Response:
    metrics.REJECTIONS.labels(problem.code).inc()
    return problem.response()


async def _on_invalid_parameter(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    cause = {
        "extra_forbidden": "this route has no such parameter",
        "string_pattern_mismatch": "it holds a control character",
    }.get(fault["type"], fault["msg"].lower())
    problem = errors.InvalidParameter(f'"{str(fault["loc"][-1])[:50]}" is refused: {cause}.')
    return await _on_problem(request, problem)


async def _on_unknown_path(request: Request, _: Exception) -> Response:
    return await _on_problem(request, errors.NotFound("No such route. See /openapi.json."))


async def _on_wrong_method(request: Request, _: Exception) -> Response:
    # Starlette's own Allow header knows only the first route with this path.
    allowed = ", ".join(
        method
        for method in ("GET", "POST", "DELETE")
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    )
    response = await _on_problem(request, errors.MethodNotAllowed(f"Use {allowed} here."))
    response.headers["Allow"] = allowed
    return response
