"""`POST /v1/score`, and the one road from patches to an answer that every protocol takes."""

from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

from bentoml import Context
from fastapi import Query, Request, Response
from starlette.datastructures import QueryParams

from pcir.data import Row, site_name
from pcir_serving import errors
from pcir_serving.api.app import BINARY, OCTETS, refusal, route
from pcir_serving.api.bodies import FIELD, SentPatch, base64_items, patches_in, validated
from pcir_serving.api.uploads import read_body, run_parser
from pcir_serving.inference.admission import Claim
from pcir_serving.inference.batcher import Task
from pcir_serving.monitoring import audit, metrics
from pcir_serving.monitoring.drift import without_ids
from pcir_serving.schemas import EncodedImages, ScoreAnswer, ScoreQuery
from pcir_serving.state.windows import SITE_LIMIT
from pcir_serving.worker import caller_of, worker_of

PATH = "/v1/score"
ERRORS = errors.TooManyPatches, errors.TooManyPixels, errors.Overloaded, errors.UnreadableImage
_FILES = {"type": "array", "items": BINARY["schema"], "minItems": 1}
_FORM = {"type": "object", "properties": {FIELD: _FILES}, "required": [FIELD]}
_BODIES: Any = {"body": EncodedImages, "takes": {"multipart/form-data": {"schema": _FORM}} | OCTETS}


async def score_upload(
    request: Request, claim: Claim, items: list[SentPatch], query: ScoreQuery
) -> ScoreAnswer:
    """Queue a request's patches, and pass their results to drift, audit, metrics and the shadow."""
    worker = worker_of(request)
    megapixels, most = sum(i.pixels for i in items) / 1e6, worker.settings.max_request_megapixels
    if megapixels > most:
        raise errors.TooManyPixels(f"These are {megapixels:g} megapixels. Send {most:g} at most.")
    claim.grow(patches=len(items))
    site, slide = site_name(query.site), query.slide.strip() or None
    patient = query.patient.strip() or None
    tasks = [
        Task(Row(name, image, site, slide=slide, patient=patient), pixels, query.heatmap)
        for name, image, pixels, *_ in items
    ]
    with worker.deployments.use() as deployment:
        scored = await deployment.batcher.score(tasks)
        results = [
            replace(each.result, message=item.fault) if item.fault else each.result
            for item, each in zip(items, scored, strict=True)
        ]
        if items[0].is_required and (faults := [r for r in results if r.status == "rejected"]):
            raise errors.UnreadableImage(f"The body cannot be scored: {faults[0].message}.")
        if _is_cancelled(request):  # Its caller will send it again, or never meant to.
            raise errors.MalformedBody("The request was cancelled, and counts for nothing.")
        drift = await deployment.drift.observe(
            site, slide, scored, patient=patient, monitor=query.monitor
        )
    caller = caller_of(request)
    if drift.bad_slides and query.monitor and not caller.may("review"):
        drift = without_ids(drift)
    model, revision = deployment.scorer.bundle.model, deployment.revision
    lines = map(audit.verdict, results, (item.image for item in items))
    facts = {"model": model, "revision": revision, "patient": patient}
    await worker.audit.log("verdict", caller.name, lines, **facts)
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


@lru_cache(maxsize=64)  # A slide's requests repeat it.
def query_of(query_string: bytes) -> ScoreQuery:
    """Read the options of a scoring request."""
    return validated(dict(QueryParams(query_string)), ScoreQuery)


@route(f"POST {PATH}", "score", raises=ERRORS, response_model=ScoreAnswer, **_BODIES)
async def score(request: Request, query: Annotated[ScoreQuery, Query()]) -> Response:
    """Score patches. In a form or JSON, an image that cannot be read is a `rejected` result.

    The body may also be one image file, or a uint8 N×H×W×3 `.npy`, and may be gzipped.
    """
    worker = worker_of(request)
    with Claim(worker.capacity) as claim:
        body, kind = await read_body(request, claim), request.headers.get("content-type", "")
        items = await run_parser(len(body), patches_in, body, kind, worker.settings)
        del body  # A form's patches are copies, and the claim covers only one of the two.
        answer = await score_upload(request, claim, items, query)
    return Response(answer.model_dump_json(), media_type="application/json")


async def score_base64(context: Context, images: list[str], query: ScoreQuery) -> Response:
    """Do the same for BentoML's API, which would make a raised refusal a 500."""
    worker = worker_of(request := context.request)
    try:
        with Claim(worker.capacity) as claim:
            items = await run_parser(sum(map(len, images)), base64_items, images, worker.settings)
            answer = await score_upload(request, claim, items, query)
    except errors.Problem as problem:
        context.response.status_code = problem.status
        return await refusal(request, problem)
    return Response(answer.model_dump_json(), media_type="application/json")
