"""What every request gets: an id, a line in the log, a count, and an answer even to a fault."""

import logging
import os
import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pcir_serving.errors import InternalError
from pcir_serving.monitoring import logs, metrics

logger = logging.getLogger(__name__)

_METHODS = frozenset({"GET", "POST", "DELETE"})
_POLLED = frozenset({"/livez", "/readyz", "/metrics"})
_FIT_FOR_LOGS = re.compile(r"[A-Za-z0-9_-]{1,64}")


class RecordExchanges:
    """ASGI middleware. It records the route's pattern, never the path or query that was sent."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 0
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _FIT_FOR_LOGS.fullmatch(given) else os.urandom(8).hex()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        token = logs.REQUEST_ID.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            logger.exception("A request failed.")
            if not status:
                fault = InternalError(f"The server failed. Its log says why, under {request_id}.")
                await fault.response()(scope, receive, send_with_id)
        finally:
            _record(scope, status or 500, time.perf_counter() - started)
            logs.REQUEST_ID.reset(token)


def _record(scope: Scope, status: int, seconds: float) -> None:
    route = getattr(scope.get("route"), "path_format", "other")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    metrics.REQUESTS.labels(route, method, status).inc()
    metrics.REQUEST_SECONDS.labels(route).observe(seconds)
    if status != 200 or route not in _POLLED:
        facts = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
        logger.info("%s %s %d", method, route, status, extra={"facts": facts})
