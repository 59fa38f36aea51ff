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
    drift,
    feedback,
    jobs,
    model,
    open_inference,
    preview,
    routes,
    scoring,
    worklist,
)
from pcir_serving.api.uploads import BODY_ERRORS, BODY_MODELS
from pcir_serving.monitoring import metrics

_KEYED = (scoring, model, drift, worklist, feedback, jobs, preview, routes, open_inference)
_PUBLIC = [*open_inference.probes.routes, *routes.public.routes, *console.router.routes]
_OURS = [*(route for module in _KEYED for route in module.router.routes), *_PUBLIC]
_PROBLEM = {errors.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
_V2_ERROR = {"application/json": {"schema": {"type": "object", "required": ["error"]}}}


class Route(NamedTuple):
    """A route, with the roles that may call it. One with no roles needs no key."""

    method: str
    path: str
    roles: tuple[Role, ...]
    description: str
    pattern: re.Pattern[str]


def _declared(route: APIRoute) -> Route:
    """Read a route, and add the errors that follow from its key, path, query and body."""
    [method] = route.methods or set()
    route.operation_id = route.name
    roles: Any = () if route in _PUBLIC else getattr(route.endpoint, "roles", ("admin",))
    kinds: list[type[errors.Problem]] = [errors.Forbidden]
    kinds += [errors.Unauthorized] if roles else []
    kinds += [errors.NotFound] if "{" in route.path else []
    kinds += BODY_ERRORS if route.openapi_extra else []
    has_input = route.dependant.query_params or route.openapi_extra or "{" in route.path
    kinds += [errors.InvalidParameter] if has_input else []
    route.responses = errors.documented(*kinds) | route.responses
    description = route.description.partition("\n")[0]
    return Route(method, route.path_format, roles, description, route.path_regex)


ROUTES = [_declared(route) for route in _OURS if isinstance(route, APIRoute)]
_BENTOMLS: list[tuple[str, str, tuple[Role, ...], str]] = [
    ("POST", "/score", ("score",), "Score base64 images, for `bentoml.SyncHTTPClient`."),
    ("GET", "/schema.json", ("score",), "Describe the service to BentoML's client."),
    ("GET", "/livez", (), "Answer while the worker's event loop runs."),
    ("GET", "/healthz", (), "The same, where a built Bento is probed."),
    ("GET", "/readyz", (), "Answer once the model is warm."),
]
ROUTES += [Route(*route, re.compile(rf"{re.escape(route[1])}\Z")) for route in _BENTOMLS]


async def refusal(request: Request, error: Exception) -> Response:
    """Count an error, and word it in the protocol that the request used."""
    problem: errors.Problem = errors.InternalError("The server failed. Its log says why.")
    if isinstance(error, errors.Problem):
        problem = error
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        problem = errors.InvalidParameter.of(fault | {"loc": fault["loc"][-1:]})
    metrics.REJECTIONS.labels(problem.code).inc()
    return problem.response(as_v2=f"{request.scope['pcir.path']}/".startswith("/v2/"))


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what FastAPI cannot see: roles, errors, and the bodies that routes read."""
        schema, reference = super().openapi(), "#/components/schemas/{model}"
        models = [(each, "validation") for each in [errors.ProblemDetails, *BODY_MODELS]]
        _, extra = models_json_schema(models, ref_template=reference)  # type: ignore[arg-type]
        schema["components"]["schemas"].update(extra["$defs"])
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for method, path, roles, *_ in ROUTES:
            if operation := schema["paths"].get(path, {}).get(method.lower()):
                operation["security"] = [{"key": list(roles)}] if roles else []
                for error in (it for code, it in operation["responses"].items() if code >= "4"):
                    error["content"] = _V2_ERROR if path.startswith("/v2") else _PROBLEM
        return schema


app = _Application(
    title="pcir",
    summary="Anomaly detection for histology. Research software, not a medical device.",
    version=pcir.__version__,
    routes=_OURS,  # Included routers would be searched twice more for each request.
    openapi_url=None,  # Ours needs a key.
    telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    exception_handlers=dict.fromkeys([errors.Problem, RequestValidationError, Exception], refusal),
)
