"""The guard: every request passes it before it reaches a route, ours or BentoML's."""

import logging
import os
import re
import time
from functools import cached_property, lru_cache
from typing import cast

import bentoml
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pcir_serving.api import scoring
from pcir_serving.api.app import ROUTES, Route, refusal
from pcir_serving.api.bodies import parse_images
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.errors import InvalidParameter, MethodNotAllowed, NotFound, Problem
from pcir_serving.inference.admission import Claim
from pcir_serving.monitoring import logs, metrics
from pcir_serving.schemas import BentoScoreRequest
from pcir_serving.worker import Worker

logger = logging.getLogger(__name__)

_PROBES = frozenset({"/livez", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_POLLED = _PROBES | {"/metrics"}
_METHODS = {"HEAD", *(route.method for route in ROUTES)}
_FIT_FOR_LOGS = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Guard:
    """Lets a request through to a listed route if its source, key and role allow, and logs it.

    It records the route's pattern, never the path or query that was sent.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @cached_property
    def _worker(self) -> Worker:
        return cast(Worker, bentoml.get_current_service().worker)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request, with its id in the header `X-Request-ID`."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, method = time.perf_counter(), 0, scope["method"]
        # uvicorn still sees its own scope, and so leaves out the body of an answer to HEAD.
        scope = {**scope, "method": "GET" if method == "HEAD" else method}
        scope["pcir.worker"], request = self._worker, Request(scope, receive)
        path = scope["pcir.path"] = scope["path"].removeprefix(scope.get("root_path", ""))
        route = _find(scope["method"], path)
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
            self._admit(request, path, route)
            if path == scoring.PATH:  # Two frameworks' routing would add 30% to one patch's cost.
                answer = await scoring.score(request, scoring.query_of(scope["query_string"]))
                await answer(scope, receive, send_with_id)
            elif path == "/score":
                await self._forward(request, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if not isinstance(error, Problem):
                logger.exception("A request failed.")
            if not status:
                await (await refusal(request, error))(scope, receive, send_with_id)
        finally:
            _record(route, method, status or 500, time.perf_counter() - started)
            logs.REQUEST_ID.reset(token)

    async def _forward(self, request: Request, send: Send) -> None:
        """Check a body for BentoML's API, which would read any size, and log a bad one."""

        def checked(body: bytes) -> bytes:
            asked = parse_images(body, BentoScoreRequest, self._worker.settings)
            return asked.model_dump_json().encode()

        async def replay() -> Message:
            return pending.pop() if pending else await request.receive()

        with Claim(self._worker.capacity) as claim:
            body = await read_body(request, claim)
            body = await run_parser(len(body), checked, body)
            pending = [{"type": "http.request", "body": body}]
            headers = [(b"content-type", b"application/json")]  # Never a pickle or a form.
            await self._app({**request.scope, "headers": headers}, replay, send)

    def _admit(self, request: Request, path: str, route: Route | None) -> None:
        access = self._worker.access
        if path not in _PROBES:
            address, port = request.scope.get("server") or ("", 0)  # A Unix socket has no port.
            access.check_source(request.headers, "localhost" if port is None else address)
        if route is None:
            if methods := sorted(method for method in _METHODS if _find(method, path)):
                allowed = ", ".join(methods).replace("GET", "GET, HEAD")
                problem = MethodNotAllowed(f"Use {allowed} here.")
                problem.headers = {"Allow": allowed}
                raise problem
            raise NotFound("No such route. See /docs.")
        if route.roles:
            request.scope["pcir.caller"] = access.authorise(request.headers, route.roles)
        if route.parameters and (unknown := request.query_params.keys() - route.parameters):
            raise InvalidParameter.of({"type": "extra_forbidden", "loc": [min(unknown)]})


@lru_cache(maxsize=64)
def _find(method: str, path: str) -> Route | None:
    if "\n" in path:  # BentoML would not pass it to the mounted app.
        return None
    return next((r for r in ROUTES if r.method == method and r.pattern.match(path)), None)


def _record(route: Route | None, method: str, status: int, seconds: float) -> None:
    path, method = route.path if route else "other", method if method in _METHODS else "other"
    metrics.series(metrics.REQUESTS, path, method, status).inc()
    metrics.series(metrics.REQUEST_SECONDS, path).observe(seconds)
    if status != 200 or path not in _POLLED:
        facts = {"method": method, "route": path, "status": status, "seconds": round(seconds, 4)}
        logger.info("%s %s %d", method, path, status, extra={"facts": facts})
