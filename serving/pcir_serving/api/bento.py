"""The routes that BentoML answers itself, and the limits in front of its `@bentoml.api`."""

from collections.abc import Sequence
from typing import Any

import bentoml
from fastapi import Request
from starlette.types import ASGIApp, Message, Send

from pcir_serving.access import Role
from pcir_serving.api.bodies import Upload, base64_items, parse_images
from pcir_serving.api.scoring import json_response, score_upload
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.errors import Problem
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import BentoScoreRequest, ScoreQuery
from pcir_serving.worker import worker_of

SCORE = "/score"
ROUTES: list[tuple[str, str, tuple[Role, ...], str]] = [
    ("POST", SCORE, ("score",), "Score base64 images, for `bentoml.SyncHTTPClient`."),
    ("GET", "/schema.json", ("score",), "Describe the service to BentoML's client."),
    ("GET", "/livez", (), "Answer while the worker's event loop runs."),
    ("GET", "/healthz", (), "The same, where a built Bento is probed."),
    ("GET", "/readyz", (), "Answer once the model is warm."),
]


async def forward(request: Request, bento_app: ASGIApp, send: Send) -> None:
    """Check a body, and have BentoML answer it. BentoML would read any size, and log a bad one."""
    worker = worker_of(request)

    def checked() -> bytes:
        return parse_images(body, BentoScoreRequest, worker.settings).model_dump_json().encode()

    async def replay() -> Message:
        return pending.pop() if pending else await request.receive()

    with worker.capacity.claim() as claim:
        body = await read_body(request, claim)
        body = await run_parser(len(body), checked)
        pending = [{"type": "http.request", "body": body}]
        headers = [(b"content-type", b"application/json")]  # Never a pickle or a form.
        await bento_app({**request.scope, "headers": headers}, replay, send)


async def score(context: bentoml.Context, images: Sequence[str], query: ScoreQuery) -> Any:
    """Score base64 images. BentoML passes a response on, but would make a raised refusal a 500."""
    worker = worker_of(request := context.request)
    try:
        with worker.capacity.claim() as claim:
            size = sum(map(len, images))
            items = await run_parser(size, base64_items, images, worker.settings)
            return json_response(await score_upload(request, claim, Upload(items), query))
    except Problem as problem:
        metrics.REJECTIONS.labels(problem.code).inc()
        context.response.status_code = problem.status
        return problem.response()
