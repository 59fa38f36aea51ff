"""The FastAPI app that the service mounts, and the list of all routes that the guard admits."""

import re
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

import pcir
from pcir_serving import console, errors
from pcir_serving.access import Role
from pcir_serving.api import (
    bento,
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
from pcir_serving.api.uploads import BODY_MODELS
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import InferenceError, ProblemDetails

_KEYED = (scoring, model, drift, feedback, jobs, preview, routes, open_inference)
_PUBLIC = [*open_inference.probes.routes, *docs.router.routes, *console.router.routes]
_OURS = [*(route for module in _KEYED for route in module.router.routes), *_PUBLIC]


class Route(NamedTuple):
    """A route, with the roles that may call it. One with no roles needs no key."""

    method: str
    path: str
    roles: tuple[Role, ...]
    description: str
    pattern: re.Pattern[str]


def _declared(route: APIRoute) -> list[Route]:
    roles: Any = () if route in _PUBLIC else getattr(route.endpoint, "roles", ("admin",))
    summary = route.description.partition("\n")[0]
    return [Route(m, route.path_format, roles, summary, route.path_regex) for m in route.methods]


ROUTES = [
    *(each for route in _OURS if isinstance(route, APIRoute) for each in _declared(route)),
    *(Route(*route, re.compile(rf"{re.escape(route[1])}\Z")) for route in bento.ROUTES),
]


def refusal(request: Request, problem: errors.Problem) -> Response:
    """Count a refusal, and word it in the protocol that the request used."""
    metrics.REJECTIONS.labels(problem.code).inc()
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return problem.response(as_v2=f"{path}/".startswith("/v2/"))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = errors.InvalidParameter.of(fault | {"loc": fault["loc"][-1:]})
    is_refusal = isinstance(error, errors.Problem)
    return refusal(request, error if is_refusal else errors.InternalError.logged())  # type: ignore[arg-type]


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what FastAPI cannot see: the guard's refusals, and the bodies that routes read."""
        schema = super().openapi()
        models = [ProblemDetails, InferenceError, feedback.Feedback, *BODY_MODELS]
        _, extra = models_json_schema(
            [(each, "validation") for each in models], ref_template="#/components/schemas/{model}"
        )
        schema["components"]["schemas"].update(extra["$defs"])
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for route in ROUTES:
            if route.roles and (
                found := schema["paths"].get(route.path, {}).get(route.method.lower())
            ):
                is_v2 = route.path.startswith("/v2")
                refusals = errors.documented(errors.Unauthorized, errors.Forbidden, as_v2=is_v2)
                found["responses"] |= {str(status): text for status, text in refusals.items()}
                found["security"] = [{"key": list(route.roles)}]
        return schema


for _route in _OURS:
    if isinstance(_route, APIRoute):
        _route.operation_id = _route.name

app = _Application(
    title="pcir",
    summary="Anomaly detection for histology. Research software, not a medical device.",
    version=pcir.__version__,
    routes=_OURS,  # Included routers would be searched twice more for each request.
    openapi_url=None,  # Ours needs a key.
    telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    exception_handlers=dict.fromkeys(
        [errors.Problem, RequestValidationError, Exception], _on_error
    ),
)
