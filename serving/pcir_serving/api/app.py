"""The FastAPI app that the service mounts, and the list of all routes that the guard admits."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar, cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel

import pcir
from pcir_serving import errors
from pcir_serving.access import Role
from pcir_serving.monitoring import metrics

F = TypeVar("F", bound=Callable[..., Any])

ANYONE = None  # In place of a role: the route needs no key.
BINARY = {"schema": {"type": "string", "format": "binary"}}
OCTETS = {"application/octet-stream": BINARY}
# Routes read their own bodies, within limits, so FastAPI does not see these models.
MODELS: list[type[BaseModel]] = [errors.ProblemDetails]
_BODY = errors.MalformedBody, errors.SlowUpload, errors.TooManyBytes, errors.UnsupportedEncoding
_V2_ERROR = {"application/json": {"schema": {"type": "object", "required": ["error"]}}}
_NEEDS_STATE = re.compile("/v1/(drift|slides|worklist|feedback|jobs)")


class Route(NamedTuple):
    """A route, with the roles that may call it. One with no roles needs no key."""

    method: str
    path: str
    roles: tuple[Role, ...]
    description: str
    pattern: re.Pattern[str]
    parameters: Set[str] = frozenset()  # If it has any, a misspelt one is refused.


_BENTOMLS: list[tuple[str, str, tuple[Role, ...], str]] = [
    ("POST", "/score", ("score",), "Score base64 images, for `bentoml.SyncHTTPClient`."),
    ("GET", "/schema.json", ("score",), "Describe the service to BentoML's client."),
    ("GET", "/livez", (), "Answer while the worker's event loop runs."),
    ("GET", "/healthz", (), "The same, where a built Bento is probed."),
    ("GET", "/readyz", (), "Answer once the model is warm."),
]
ROUTES = [Route(*route, re.compile(rf"{re.escape(route[1])}\Z")) for route in _BENTOMLS]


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


app = FastAPI(
    title="pcir",
    summary="Anomaly detection for histology. Research software, not a medical device.",
    version=pcir.__version__,
    openapi_url=None,  # Ours needs a key.
    generate_unique_id_function=lambda route: route.name,
    telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    exception_handlers=dict.fromkeys([errors.Problem, RequestValidationError, Exception], refusal),
)


def route(
    line: str,
    role: Role | None,
    *others: Role,
    raises: Sequence[type[errors.Problem]] = (),
    body: type[BaseModel] | None = None,
    takes: Mapping[str, Any] | None = None,
    gives: Sequence[str] = (),
    **options: Any,
) -> Callable[[F], F]:
    """Declare a route, such as "GET /v1/model", for the guard, for FastAPI and for the schema.

    `raises` has the errors beyond those that follow from its key, path and input. `body` is its
    JSON, `takes` its other kinds of body, and `gives` the media types of the files that it sends.
    """
    (method, path), roles = line.split(), (role, *others) if role else ()
    extra: dict[str, Any] = {"security": [{"key": list(roles)}] if roles else []}
    kinds: list[type[errors.Problem]] = [errors.Forbidden, *raises]
    kinds += [errors.Unauthorized] if roles else []
    kinds += [errors.NotFound] if "{" in path else []
    kinds += [errors.StateUnavailable] if _NEEDS_STATE.match(path) else []
    if body:
        MODELS.append(body)
        content = {"application/json": _reference(body), **(takes or {})}
        extra["requestBody"], kinds = {"required": True, "content": content}, [*kinds, *_BODY]

    def add(endpoint: F) -> F:
        app.add_api_route(path, endpoint, methods=[method], openapi_extra=extra, **options)
        added = cast(APIRoute, app.routes[-1])
        if added.dependant.query_params or body or "{" in path:
            kinds.append(errors.InvalidParameter)
        added.responses = _refusals(kinds, as_v2=path.startswith("/v2"))
        if gives:
            added.responses[200] = {"content": dict.fromkeys(gives, BINARY)}
            added.response_class = added.response_class if added.response_model else Response
        summary, query = added.description.partition("\n")[0], added.dependant.query_params
        # A model of the query checks its own names.
        names = {q.name for q in query if not hasattr(q.field_info.annotation, "model_fields")}
        ROUTES.append(Route(method, added.path_format, roles, summary, added.path_regex, names))
        return endpoint

    return add


def _refusals(kinds: Sequence[type[errors.Problem]], *, as_v2: bool) -> dict[int | str, Any]:
    content = _V2_ERROR if as_v2 else {errors.MEDIA_TYPE: _reference(errors.ProblemDetails)}
    responses: dict[int | str, Any] = {}
    for kind in sorted(dict.fromkeys(kinds), key=lambda kind: kind.status):
        response = responses.setdefault(kind.status, {"description": "", "content": content})
        response["description"] += f"`{kind.code}`: {kind.__doc__}\n\n"
    return responses


def _reference(model: type[BaseModel]) -> dict[str, Any]:
    return {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}
