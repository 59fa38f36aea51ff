"""The drift routes: each site's report, history and slides."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field

from pcir.data import site_name
from pcir.drift import DriftReport, SlideReport
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.errors import documented
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.history import DriftPoint
from pcir_serving.state.windows import MAX_SLIDES, Windows
from pcir_serving.worker import caller_of, worker_of

router = APIRouter(responses=documented(errors.StateUnavailable))

# An empty one is more likely a script's unset variable than a wish to empty `default`.
_SiteInPath = Annotated[SiteName, Path(min_length=1)]


class SlidesQuery(BaseModel, extra="forbid"):
    """Which slides are asked about."""

    site: SiteName = Field(default="", description="The hospital or scanner; `default` if empty.")
    slide: SlideName = Field(default="", description="Only slides that were sent with this id.")
    patient: SlideName = Field(default="", description="Only this patient's slides.")
    limit: int = Field(default=100, ge=1, le=MAX_SLIDES)


@router.get("/v1/drift")
@needs("monitor", "review")
async def drift(request: Request) -> dict[Literal["sites"], list[DriftReport]]:
    """Give every monitored site's drift."""
    with worker_of(request).deployments.use() as deployment:
        return {"sites": await deployment.drift.reports()}


@router.get("/v1/drift/{site:path}/history")
@needs("monitor", "review")
async def drift_history(
    request: Request, site: _SiteInPath
) -> dict[Literal["points"], list[DriftPoint]] | DriftReport:
    """Give a point for each minute with traffic, change of state, reset and new model."""
    # Routes are matched after decoding, so a site named lab/history ends up here as well.
    if request.scope["raw_path"].lower().endswith(b"%2fhistory"):
        return await site_drift(request, f"{site}/history")
    with worker_of(request).deployments.use() as deployment:
        points = await deployment.drift.ask(Windows.points, site_name(site))
    if points is None:
        raise _no_window(site)
    return {"points": points}


@router.get("/v1/drift/{site:path}")
@needs("monitor", "review")
async def site_drift(request: Request, site: _SiteInPath) -> DriftReport:
    """Give one site's drift."""
    try:
        with worker_of(request).deployments.use() as deployment:
            reports = await deployment.drift.reports(site_name(site))
    except errors.StateUnavailable as problem:
        return DriftReport(site=site_name(site), state="unavailable", message=str(problem))
    if not reports:
        raise _no_window(site)
    return reports[0]


@router.delete("/v1/drift/{site:path}", status_code=204)
async def empty_window(request: Request, site: _SiteInPath) -> None:
    """Empty a site's window, as after fixing its scanner."""
    with worker_of(request).deployments.use() as deployment:
        if not await deployment.drift.empty(site_name(site)):
            raise _no_window(site)
    await worker_of(request).audit.log("reset", caller_of(request).name, site=site_name(site))


@router.get("/v1/slides")
@needs("monitor", "review")
async def slides(
    request: Request, query: Annotated[SlidesQuery, Query()]
) -> dict[Literal["slides"], list[SlideReport]]:
    """Give the quality checks of a site's slides, newest first, or of those with a known id."""
    ids = site_name(query.site), query.slide.strip() or None, query.patient.strip() or None
    with worker_of(request).deployments.use() as deployment:
        return {"slides": await deployment.drift.ask(Windows.slides, *ids, query.limit)}


def _no_window(site: str) -> errors.NotFound:
    return errors.NotFound(f'No site "{site_name(site)}" has sent anything to this model.')
