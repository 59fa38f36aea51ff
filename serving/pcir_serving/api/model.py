"""The routes that describe the model in service, replace it, and compare it with its shadow."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from pcir.bundle import Bundle
from pcir.imaging.heatmaps import HeatScale
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.errors import documented
from pcir_serving.schemas import ModelDescription, ReloadAnswer, ReloadQuery, ShadowReport
from pcir_serving.worker import worker_of

logger = logging.getLogger(__name__)

router = APIRouter()


@router.get("/v1/model", responses={200: {"model": ModelDescription}}, response_model=None)
@needs("score", "monitor")
async def model(request: Request) -> dict[str, Any]:
    """Describe the bundle that is being served, with the heat scale of each site."""
    scorer = worker_of(request).deployments.current.scorer
    calibration, rate = scorer.bundle.calibration, scorer.false_alarm_rate
    described = scorer.describe()
    described["heat_scale"] = HeatScale.of(calibration.pooled, rate).describe()
    for name, site in described["sites"].items():
        site["heat_scale"] = HeatScale.of(calibration.of(name), rate).describe()
    return described


@router.post(
    "/v1/model/reload",
    response_model=None,
    responses={
        200: {"model": ReloadAnswer},
        **documented(
            errors.Conflict,
            errors.CalibrationLost,
            errors.BadBundle,
            errors.InvalidParameter,
            errors.NoRoom,
        ),
    },
)
async def reload_model(request: Request, query: Annotated[ReloadQuery, Query()]) -> dict[str, Any]:
    """Have every worker take the bundle that is now at the served path, and wait until they do."""
    worker = worker_of(request)
    lost: list[str] = []

    def approve(new: Bundle) -> None:
        calibrated = worker.deployments.current.scorer.bundle.calibration.sites
        lost.extend(sorted(calibrated.keys() - new.calibration.sites.keys()))
        if lost and query.keep_sites:
            raise errors.CalibrationLost(f"{_loss(lost)} The old model goes on serving.")

    await worker.reloader.reload(approve)
    if warning := _loss(lost) if lost else None:
        logger.warning("%s", warning)
    return {**await model(request), "lost_sites": lost, "warning": warning}


@router.get("/v1/shadow", responses=documented(errors.NotFound))
@needs("review", "monitor")
async def shadow(request: Request) -> ShadowReport:
    """Compare the shadow's verdicts with the live model's, by site, since the server started."""
    worker = worker_of(request)
    if worker.shadow is None:
        raise errors.NotFound("This server has no shadow. Start it with --shadow BUNDLE.")
    return await asyncio.to_thread(worker.shadow.report, worker.deployments.current.scorer.bundle)


def _loss(sites: list[str]) -> str:
    return (
        f"The new bundle has no calibration for {', '.join(map(repr, sites))}, which the old one "
        "had. Under the pooled threshold, the false-positive rate is not assured there. Run "
        "`pcir calibrate` on the new bundle, and reload."
    )
