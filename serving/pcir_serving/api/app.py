"""The ASGI application: every router, the API key in front of them, and errors as problems."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic.json_schema import models_json_schema
from starlette.requests import HTTPConnection
from starlette.routing import Match
from starlette.types import Lifespan

import pcir
from pcir_serving import console, errors
from pcir_serving.api import (
    docs,
    drift,
    feedback,
    jobs,
    model,
    open_inference,
    preview,
    routes,
    scoring,
)
from pcir_serving.api.middleware import FrontDoor, refusal
from pcir_serving.schemas import InferenceError, ProblemDetails
from pcir_serving.settings import Settings
from pcir_serving.worker import open_worker, worker_of

_KEYED_ROUTERS = (
    scoring.router,
    drift.router,
    model.router,
    feedback.router,
    jobs.router,
    preview.router,
    routes.router,
)
_PUBLIC_ROUTERS = (routes.probes, open_inference.probes, docs.router, console.router)


class _ApiKey(HTTPBearer):
    async def __call__(self, request: HTTPConnection) -> None:
        worker_of(request).access.check_key(request.headers)


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        # Routes refer to these by hand: FastAPI would list a model only for a body that it reads.
        models = (
            ProblemDetails,
            InferenceError,
            open_inference.InferenceRequest,
            feedback.Feedback,
        )
        _, extra = models_json_schema(
            [(each, "validation") for each in models], ref_template="#/components/schemas/{model}"
        )
        schema = super().openapi()
        schema["components"]["schemas"].update(extra["$defs"])
        return schema


@asynccontextmanager
async def _own_worker(app: FastAPI) -> AsyncIterator[None]:
    async with open_worker(Settings.of()) as app.state.worker:
        yield


def create_app(lifespan: Lifespan[FastAPI] = _own_worker, *further: APIRouter) -> FastAPI:
    """Make the app. It reads no settings and loads no model until it is started.

    Args:
        lifespan: Puts a `Worker` in `app.state.worker`. The BentoML service gives its own.
        further: More routers, which need a key.
    """
    app = _Application(
        title="pcir",
        summary="Anomaly detection for histology. Research software, not a medical device.",
        version=pcir.__version__,
        lifespan=lifespan,
        openapi_url=None,  # Ours needs a key.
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
    key = [Depends(_ApiKey(scheme_name="HTTPBearer", description="A key, if the server has any."))]
    refusals = errors.documented(errors.Unauthorized, errors.Forbidden)
    for router in (*_KEYED_ROUTERS, *further):
        app.include_router(router, dependencies=key, responses=refusals)
    app.include_router(open_inference.router, dependencies=key)  # Its errors have their own form.
    for router in _PUBLIC_ROUTERS:
        app.include_router(router)
    app.add_middleware(scoring.ScoreShortcut)
    app.add_middleware(FrontDoor)
    return app


async def _on_problem(request: Request, problem: errors.Problem) -> Response:
    return refusal(request, problem)


async def _on_invalid_parameter(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    return refusal(request, errors.InvalidParameter.of(fault | {"loc": fault["loc"][-1:]}))


async def _on_unknown_path(request: Request, _: Exception) -> Response:
    return refusal(request, errors.NotFound("No such route. See /docs."))


async def _on_wrong_method(request: Request, _: Exception) -> Response:
    # Starlette's own Allow header knows only the first route with this path.
    allowed = ", ".join(
        "GET, HEAD" if method == "GET" else method
        for method in ("GET", "POST", "DELETE")
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    )
    response = refusal(request, errors.MethodNotAllowed(f"Use {allowed} here."))
    response.headers["Allow"] = allowed
    return response
