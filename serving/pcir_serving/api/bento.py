"""The way to the service's `@bentoml.api`, which puts our keys and limits in front of BentoML.

BentoML would read a body of any size, and log the contents of one that is invalid.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pcir_serving.api.bodies import Upload, base64_items, check_json_images, parse_json
from pcir_serving.api.scoring import json_response, score_upload
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.errors import Problem
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import BentoScoreRequest, ScoreQuery
from pcir_serving.worker import Worker, worker_of


def router(bento_app: ASGIApp, schema: Mapping[str, Any]) -> APIRouter:
    """Make the two routes that `bentoml.SyncHTTPClient` calls."""
    routes = APIRouter(include_in_schema=False)

    @routes.get("/schema.json")
    async def bento_schema() -> Response:
        return JSONResponse(schema)

    @routes.post("/score")
    async def bento_score() -> Response:
        return _Forwarded(bento_app)

    return routes


async def score(worker: Worker, images: Sequence[str], query: ScoreQuery) -> Response:
    """Score base64 images. BentoML passes a response on, but would make a raised refusal a 500."""
    try:
        with worker.capacity.claim() as claim:
            size = sum(map(len, images))
            items = await run_parser(size, lambda: base64_items(images, worker.settings))
            return json_response(await score_upload(worker, claim, Upload(items), query))
    except Problem as problem:
        metrics.REJECTIONS.labels(problem.code).inc()
        return problem.response()


class _Forwarded(Response):
    """Reads and checks the body, holding its room in the queue, and has BentoML answer it."""

    def __init__(self, bento_app: ASGIApp) -> None:
        super().__init__()
        self._bento_app = bento_app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        worker = worker_of(request)

        def checked() -> bytes:
            check_json_images(body, worker.settings)
            return parse_json(body, BentoScoreRequest).model_dump_json().encode()

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        with worker.capacity.claim() as claim:
            with metrics.READ_SECONDS.time():
                body = await read_body(request, claim, worker.settings)
                body = await run_parser(len(body), checked)
            pending = [{"type": "http.request", "body": body}]
            headers = [(b"content-type", b"application/json")]  # Never a pickle or a form.
            await self._bento_app({**scope, "headers": headers}, replay, send)
