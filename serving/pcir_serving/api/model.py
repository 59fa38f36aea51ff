"""The routes that describe the model in service, replace it, and compare it with its shadow."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from pcir.bundle import lost_sites
from pcir.bundle.metadata import Metadata
from pcir.bundle.store import is_tag
from pcir.imaging.heatmaps import HeatScale
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.inference.reload import loss_of
from pcir_serving.inference.shadow import Shadow
from pcir_serving.worker import caller_of, worker_of

logger = logging.getLogger(__name__)

router = APIRouter()


class ModelDescription(Metadata, extra="allow"):
    """What `pcir inspect --json` prints, with a `heat_scale` for each site and for the others."""

    model: str
    revision: str
    previous: dict[str, str | None] | None = Field(description="What a rollback returns to.")
    lost_sites: list[str] = Field(default=[], description="Uncalibrated by a forced change.")


class ChangeQuery(BaseModel, extra="forbid"):
    """How to change the model."""

    force: bool = Field(default=False, description="Go on past a refusal with the status 409.")
    keep_sites: bool = Field(default=False, description="Lose no calibration, even with `force`.")


class ReloadQuery(ChangeQuery):
    """What to reload."""

    to: str | None = Field(default=None, description="A tag or a revision in the model store.")


_DESCRIBED: dict[int | str, Any] = {200: {"model": ModelDescription}}
_NOT_FOUND = errors.documented(errors.NotFound)
_REFUSALS = errors.Conflict, errors.CalibrationLost, errors.NoBetterThanChance, errors.BadBundle
_CHANGED = _DESCRIBED | errors.documented(*_REFUSALS, errors.InvalidParameter, errors.NoRoom)


@router.get("/v1/model", responses=_DESCRIBED)
@needs("score", "monitor")
async def model(request: Request) -> Any:
    """Describe the bundle in service, and name the revision before it."""
    worker = worker_of(request)
    scorer, previous = worker.deployments.current.scorer, worker.reloader.in_service.previous
    calibration, rate = scorer.bundle.calibration, scorer.false_alarm_rate
    described = scorer.describe()
    described["heat_scale"] = HeatScale.of(calibration.pooled, rate).describe()
    for name, site in described["sites"].items():
        site["heat_scale"] = HeatScale.of(calibration.of(name), rate).describe()
    return described | {"previous": previous and previous.model_dump(exclude={"folder"})}


@router.post("/v1/model/reload", responses=_CHANGED)
async def reload_model(request: Request, query: Annotated[ReloadQuery, Query()]) -> Any:
    """Serve the bundle that is now at the served path, or with `to` one from the model store."""
    if query.to is not None and not is_tag(query.to):
        raise errors.InvalidParameter('"to" must be a tag, such as pcir:latest, or a revision.')
    return await _change(request, "reload", query.to or worker_of(request).settings.bundle, query)


@router.post("/v1/model/rollback", responses=_CHANGED | _NOT_FOUND)
async def rollback(request: Request, query: Annotated[ChangeQuery, Query()]) -> Any:
    """Return to the previous revision, with its sites' calibration."""
    if (previous := worker_of(request).reloader.in_service.previous) is None:
        raise errors.NotFound("This server has served no earlier revision to return to.")
    return await _change(request, "rollback", str(previous.folder), query)


@router.get("/v1/shadow", responses=_NOT_FOUND)
@needs("review", "monitor")
async def shadow(request: Request) -> dict[str, Any]:
    """Give the shadow's check, and compare its verdicts with the live model's, by site.

    `refusal` says why a switch would need `force`. `live_only` and `shadow_only` count patches that
    only one model flagged. `shed` counts samples that were dropped, since live work came first.
    """
    worker, candidate = worker_of(request), _shadow(request)
    bundle, live = candidate.scorer.bundle, worker.deployments.current.scorer.bundle
    return {
        "model": live.model,
        "revision": live.revision,
        "shadow": {"model": bundle.model, "revision": bundle.revision},
        "check": bundle.metadata.check,
        "is_live": live.revision == bundle.revision,
        "lost_sites": lost_sites(live, bundle.calibration.sites),
        "refusal": str(worker.reloader.refusal(bundle) or "") or None,
        **await asyncio.to_thread(candidate.report, live),
    }


@router.post("/v1/shadow/switch", responses=_CHANGED | _NOT_FOUND)
async def switch(request: Request, query: Annotated[ChangeQuery, Query()]) -> Any:
    """Put the shadow in service."""
    return await _change(request, "switch", str(_shadow(request).scorer.bundle.path), query)


def _shadow(request: Request) -> Shadow:
    if found := worker_of(request).shadow:
        return found
    raise errors.NotFound("This server has no shadow. Start it with --shadow BUNDLE.")


async def _change(request: Request, event: str, bundle: str, query: ChangeQuery) -> Any:
    worker = worker_of(request)
    old = worker.deployments.current
    try:
        await worker.reloader.change(bundle, force=query.force, keep_sites=query.keep_sites)
    finally:  # The model may have changed even though a worker was slow to follow.
        if (new := worker.deployments.current) is not old:
            facts = {"revision": new.revision, "previous": old.revision, "force": query.force}
            await worker.audit.log(event, caller_of(request).name, **facts)
    lost = lost_sites(old.scorer.bundle, new.scorer.bundle.calibration.sites)
    if warning := loss_of(lost) if lost else None:
        logger.warning("Revision %s was forced. %s", new.revision, warning)
    return {**await model(request), "lost_sites": lost, "warning": warning}
