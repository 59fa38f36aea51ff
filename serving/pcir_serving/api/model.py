"""The routes that describe the model in service, replace it, and compare it with its shadow."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import Query, Request

from pcir.bundle import lost_sites
from pcir.bundle.store import is_tag
from pcir.imaging.heatmaps import HeatScale
from pcir_serving import errors
from pcir_serving.api.app import route
from pcir_serving.inference.deployments import loss_of
from pcir_serving.inference.shadow import Shadow
from pcir_serving.worker import caller_of, worker_of

logger = logging.getLogger(__name__)

_REFUSALS = errors.Conflict, errors.CalibrationLost, errors.NoBetterThanChance, errors.BadBundle
_RAISES = *_REFUSALS, errors.NotFound, errors.NoRoom
_Force = Annotated[bool, Query(description="Go on past a refusal with the status 409.")]


@route("GET /v1/model", "score", "monitor")
async def model(request: Request) -> dict[str, Any]:
    """Give what `pcir inspect --json` prints, with `heat_scale`s and the `previous` revision."""
    live = worker_of(request).deployments
    scorer, previous = live.current.scorer, live.in_service.previous
    calibration, rate = scorer.bundle.calibration, scorer.false_alarm_rate
    described = scorer.describe()
    described["heat_scale"] = HeatScale.of(calibration.pooled, rate).describe()
    for name, site in described["sites"].items():
        site["heat_scale"] = HeatScale.of(calibration.of(name), rate).describe()
    return described | {"previous": previous and previous.model_dump(exclude={"folder"})}


@route("POST /v1/model/reload", "admin", raises=_RAISES)
async def reload_model(
    request: Request, to: str | None = None, force: _Force = False, keep_sites: bool = False
) -> Any:
    """Serve the bundle that is now at the served path, or go `to` a tag or revision of the store.

    With `keep_sites`, not even `force` loses a site's calibration.
    """
    if to is not None and not is_tag(to):
        raise errors.InvalidParameter('"to" must be a tag, such as pcir:latest, or a revision.')
    bundle = to or worker_of(request).settings.bundle
    return await _change(request, "reload", bundle, force, keep_sites)


@route("POST /v1/model/rollback", "admin", raises=_RAISES)
async def rollback(request: Request, force: _Force = False, keep_sites: bool = False) -> Any:
    """Return to the previous revision, with its sites' calibration."""
    if (previous := worker_of(request).deployments.in_service.previous) is None:
        raise errors.NotFound("This server has served no earlier revision to return to.")
    return await _change(request, "rollback", str(previous.folder), force, keep_sites)


@route("GET /v1/shadow", "review", "monitor", raises=[errors.NotFound])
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
        "refusal": str(worker.deployments.refusal(bundle) or "") or None,
        **await asyncio.to_thread(candidate.report, live),
    }


@route("POST /v1/shadow/switch", "admin", raises=_RAISES)
async def switch(request: Request, force: _Force = False, keep_sites: bool = False) -> Any:
    """Put the shadow in service."""
    bundle = str(_shadow(request).scorer.bundle.path)
    return await _change(request, "switch", bundle, force, keep_sites)


def _shadow(request: Request) -> Shadow:
    if found := worker_of(request).shadow:
        return found
    raise errors.NotFound("This server has no shadow. Start it with --shadow BUNDLE.")


async def _change(request: Request, event: str, bundle: str, force: bool, keep_sites: bool) -> Any:
    worker = worker_of(request)
    old = worker.deployments.current
    try:
        await worker.deployments.change(bundle, force=force, keep_sites=keep_sites)
    finally:  # The model may have changed even though a worker was slow to follow.
        if (new := worker.deployments.current) is not old:
            facts = {"revision": new.revision, "previous": old.revision, "force": force}
            await worker.audit.log(event, caller_of(request).name, **facts)
    lost = lost_sites(old.scorer.bundle, new.scorer.bundle.calibration.sites)
    if warning := loss_of(lost) if lost else None:
        logger.warning("Revision %s was forced. %s", new.revision, warning)
    return {**await model(request), "lost_sites": lost, "warning": warning}
