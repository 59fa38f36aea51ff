"""What every request passes: the access log with its id and metrics, and the source guard."""

import logging
import os
import re
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pcir_serving.errors import Forbidden, InternalError, Problem
from pcir_serving.monitoring import logs, metrics
from pcir_serving.worker import worker_of

logger = logging.getLogger(__name__)

_METHODS = frozenset({"GET", "HEAD", "POST", "DELETE"})
_PROBES = frozenset({"/livez", "/readyz", "/v2/health/live", "/v2/health/ready"})
_POLLED = _PROBES | {"/metrics"}
_FIT_FOR_LOGS = re.compile(r"[A-Za-z0-9_-]{1,64}")


class FrontDoor:
    """Guards, logs and counts each request, answers a fault, and routes HEAD as GET.

    It records the route's pattern, never the path or query that was sent.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on unless its source is refused, and record how it was answered."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, method = time.perf_counter(), 0, scope["method"]
        if method == "HEAD":  # The server still sees its own scope, and leaves out the body.
            scope = {**scope, "method": "GET"}
        request = Request(scope)
        given = request.headers.get("x-request-id", "")
        request_id = given if _FIT_FOR_LOGS.fullmatch(given) else os.urandom(8).hex()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        token = logs.REQUEST_ID.set(request_id)
        try:
            await (_refused_source(request) or self._app)(scope, receive, send_with_id)
        except Exception:
            logger.exception("A request failed.")
            if not status:
                fault = InternalError(f"The server failed. Its log says why, under {request_id}.")
                await fault.response(_is_open_inference(request))(scope, receive, send_with_id)
        finally:
            _record(scope, method, status or 500, time.perf_counter() - started)
            logs.REQUEST_ID.reset(token)


def refusal(request: Request, problem: Problem) -> Response:
    """Count a refusal, and word it in the protocol that the request used."""
    metrics.REJECTIONS.labels(problem.code).inc()
    return problem.response(_is_open_inference(request))


def _is_open_inference(request: Request) -> bool:
    return f"{_path(request)}/".startswith("/v2/")


def _path(request: Request) -> str:
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", ""))


def _refused_source(request: Request) -> Response | None:
    if _path(request) in _PROBES:
        return None
    address, port = request.scope.get("server") or ("", 0)  # A Unix socket has no port.
    try:
        access = worker_of(request).access
        access.check_source(request.headers, "localhost" if port is None else address)
    except Forbidden as problem:
        return refusal(request, problem)
    return None


def _record(scope: Scope, method: str, status: int, seconds: float) -> None:
    route = getattr(scope.get("route"), "path_format", "other")
    method = method if method in _METHODS else "other"
    metrics.count_request(route, method, status, seconds)
    if status != 200 or route not in _POLLED:
        facts = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
        logger.info("%s %s %d", method, route, status, extra=facts)
