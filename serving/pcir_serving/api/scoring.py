"""`POST /v1/score`, and the one road from patches to an answer that every protocol takes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError
from starlette.datastructures import QueryParams

from pcir.data import Row, site_name
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.bodies import FIELD, Upload, patches_in
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.inference.admission import Claim
from pcir_serving.inference.batcher import Task
from pcir_serving.monitoring import audit, metrics
from pcir_serving.schemas import BINARY, EncodedImages, ScoreAnswer, ScoreQuery
from pcir_serving.state.windows import SITE_LIMIT
from pcir_serving.worker import caller_of, worker_of

PATH = "/v1/score"
_FORM = {
    "type": "object",
    "properties": {FIELD: {"type": "array", "items": BINARY, "minItems": 1}},
    "required": [FIELD],
    "additionalProperties": False,
}
_BODY = {
    "required": True,
    "description": "A form, JSON, one image file, or a uint8 N×H×W×3 `.npy`. It may be gzipped.",
    "content": {
        "multipart/form-data": {"schema": _FORM},
        "application/json": {"schema": EncodedImages.model_json_schema()},
        "application/octet-stream": {"schema": BINARY},
    },
}


async def score_upload(
    request: Request, claim: Claim, upload: Upload, query: ScoreQuery
) -> ScoreAnswer:
    """Queue a request's patches, and pass their results to drift, audit, metrics and the shadow."""
    worker = worker_of(request)
    claim.grow(patches=len(upload.items))
    site, slide = site_name(query.site), query.slide.strip() or None
    patient = query.patient.strip() or None
    tasks = [
        Task(Row(name, image, site, slide=slide, patient=patient), pixels, query.heatmap)
        for name, image, pixels, _ in upload.items
    ]
    with worker.deployments.use() as deployment:
        scored = await deployment.batcher.score(tasks)
        results = [
            replace(each.result, message=item.fault) if item.fault else each.result
            for item, each in zip(upload.items, scored, strict=True)
        ]
        if upload.all_or_nothing and (faults := [r for r in results if r.status == "rejected"]):
            raise errors.UnreadableImage(f"The body cannot be scored: {faults[0].message}.")
        if _is_cancelled(request):  # Its caller will send it again, or never meant to.
            raise errors.MalformedBody("The request was cancelled, and counts for nothing.")
        drift = await deployment.drift.observe(
            site, slide, scored, patient=patient, monitor=query.monitor
        )
    model, revision = deployment.scorer.bundle.model, deployment.revision
    lines = (
        audit.verdict(result, item.image)
        for item, result in zip(upload.items, results, strict=True)
    )
    await worker.audit.log(
        "verdict", caller_of(request).name, lines, model=model, revision=revision, patient=patient
    )
    if query.monitor:
        is_calibrated = site in deployment.scorer.bundle.calibration.sites
        label = worker.site_labels.label(site, is_calibrated, drift.message != SITE_LIMIT)
        metrics.count_results(label, results)
        if worker.shadow:
            worker.shadow.offer(revision, label, tasks, results)
    return ScoreAnswer(model=model, revision=revision, results=results, drift=drift)


def _is_cancelled(request: Request) -> bool:
    """Look for a disconnect without waiting. Starlette's way costs a tenth of a whole request."""
    with closing(request.receive().__await__()) as receiving:
        try:
            next(receiving)
        except StopIteration as received:
            return bool(received.value["type"] == "http.disconnect")
    return False


def json_response(answer: ScoreAnswer) -> Response:
    """Encode an answer, without FastAPI's second validation of it."""
    return Response(answer.model_dump_json(), media_type="application/json")


def parse_query(parameters: Mapping[str, Any]) -> ScoreQuery:
    """Validate the options of a scoring request."""
    try:
        return ScoreQuery.model_validate(parameters)
    except ValidationError as error:
        raise errors.InvalidParameter.of(error.errors()[0]) from None


@lru_cache(maxsize=64)  # A slide's requests repeat it.
def query_of(query_string: bytes) -> ScoreQuery:
    """Do the same for a query string."""
    return parse_query(dict(QueryParams(query_string)))


router = APIRouter()


@router.post(PATH, response_model=ScoreAnswer, openapi_extra={"requestBody": _BODY})
@needs("score")
async def score(request: Request, query: Annotated[ScoreQuery, Query()]) -> Response:
    """Score patches. In a form or JSON, an image that cannot be read is a `rejected` result."""
    worker = worker_of(request)
    with worker.capacity.claim() as claim:
        body, kind = await read_body(request, claim), request.headers.get("content-type", "")
        upload = await run_parser(len(body), patches_in, body, kind, worker.settings)
        del body  # A form's patches are copies, and the claim covers only one of the two.
        answer = await score_upload(request, claim, upload, query)
    return json_response(answer)
