"""The drift routes: each site's report, history and slides."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field

from pcir.data import site_name
from pcir.drift import DriftReport, SlideReport
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.errors import documented
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.history import MAX_SLIDES, DriftPoint
from pcir_serving.worker import caller_of, worker_of

router = APIRouter()

# An empty one is more likely a script's unset variable than a wish to empty `default`.
_SiteInPath = Annotated[SiteName, Path(min_length=1)]
_SITE_ERRORS = documented(errors.NotFound, errors.InvalidParameter, errors.StateUnavailable)


class DriftAnswer(BaseModel):
    """Every monitored site's report."""

    sites: list[DriftReport]


class DriftHistory(BaseModel):
    """One site's drift over time."""

    points: list[DriftPoint] = Field(description="Oldest first.")


class SlidesQuery(BaseModel, extra="forbid"):
    """Which slides are asked about."""

    site: SiteName = Field(default="", description="The hospital or scanner; `default` if empty.")
    slide: SlideName = Field(default="", description="Only slides that were sent with this id.")
    patient: SlideName = Field(default="", description="Only this patient's slides.")
    limit: int = Field(default=100, ge=1, le=MAX_SLIDES)


class SlidesAnswer(BaseModel):
    """The checks of a site's slides."""

    slides: list[SlideReport] = Field(description="Newest first.")


@router.get("/v1/drift", responses=documented(errors.StateUnavailable))
@needs("monitor", "review")
async def drift(request: Request) -> DriftAnswer:
    """Every monitored site's drift."""
    with worker_of(request).deployments.use() as deployment:
        return DriftAnswer(sites=await deployment.drift.reports())


@router.get(
    "/v1/drift/{site:path}/history",
    response_model=None,
    responses={200: {"model": DriftHistory}, **_SITE_ERRORS},
)
@needs("monitor", "review")
async def drift_history(request: Request, site: _SiteInPath) -> DriftHistory | DriftReport:
    """A point for each minute with traffic, each change of state, each reset and each new model."""
    # Routes are matched after decoding, so a site named lab/history ends up here as well.
    if request.scope["raw_path"].lower().endswith(b"%2fhistory"):
        return await site_drift(request, f"{site}/history")
    with worker_of(request).deployments.use() as deployment:
        points = await deployment.drift.points(site_name(site))
    if points is None:
        raise _no_window(site)
    return DriftHistory(points=points)


@router.get("/v1/drift/{site:path}", responses=documented(errors.NotFound, errors.InvalidParameter))
@needs("monitor", "review")
async def site_drift(request: Request, site: _SiteInPath) -> DriftReport:
    """One site's drift."""
    try:
        with worker_of(request).deployments.use() as deployment:
            reports = await deployment.drift.reports(site_name(site))
    except errors.StateUnavailable as problem:
        return DriftReport(site=site_name(site), state="unavailable", message=str(problem))
    if not reports:
        raise _no_window(site)
    return reports[0]


@router.delete("/v1/drift/{site:path}", status_code=204, responses=_SITE_ERRORS)
async def empty_window(request: Request, site: _SiteInPath) -> None:
    """Empty a site's window, as after fixing its scanner."""
    with worker_of(request).deployments.use() as deployment:
        if not await deployment.drift.empty(site_name(site)):
            raise _no_window(site)
    await worker_of(request).audit.log("reset", caller_of(request).name, site=site_name(site))


@router.get("/v1/slides", responses=documented(errors.InvalidParameter, errors.StateUnavailable))
@needs("monitor", "review")
async def slides(request: Request, query: Annotated[SlidesQuery, Query()]) -> SlidesAnswer:
    """The quality check of each slide that a site has sent, or of those with a known id."""
    site, slide, patient = site_name(query.site), query.slide.strip(), query.patient.strip()
    with worker_of(request).deployments.use() as deployment:
        found = await deployment.drift.slides(site, slide or None, patient or None, query.limit)
    return SlidesAnswer(slides=found)


def _no_window(site: str) -> errors.NotFound:
    return errors.NotFound(f'No site "{site_name(site)}" has sent anything to this model.')
