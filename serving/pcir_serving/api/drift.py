"""The drift routes: each site's report, history and slides."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import Path, Query, Request

from pcir.data import site_name
from pcir.drift import DriftReport, SlideReport
from pcir_serving import errors
from pcir_serving.api.app import route
from pcir_serving.monitoring.drift import without_ids
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.history import DriftPoint
from pcir_serving.state.windows import MAX_SLIDES, Windows
from pcir_serving.worker import caller_of, worker_of

# An empty one is more likely a script's unset variable than a wish to empty `default`.
_SiteInPath = Annotated[SiteName, Path(min_length=1)]


@route("GET /v1/drift", "monitor", "review")
async def drift(request: Request) -> dict[Literal["sites"], list[DriftReport]]:
    """Give every monitored site's drift."""
    return {"sites": await _reports(request)}


@route("GET /v1/drift/{site:path}/history", "monitor", "review")
async def drift_history(
    request: Request, site: _SiteInPath
) -> dict[Literal["points"], list[DriftPoint]] | DriftReport:
    """Give a point for each minute with traffic, change of state, reset and new model."""
    # Routes are matched after decoding, so a site named lab/history ends up here as well.
    if request.scope["raw_path"].lower().endswith(b"%2fhistory"):
        return await site_drift(request, f"{site}/history")
    if (points := await _ask(request, Windows.points, site_name(site))) is None:
        raise _no_window(site)
    return {"points": points}


@route("GET /v1/drift/{site:path}", "monitor", "review")
async def site_drift(request: Request, site: _SiteInPath) -> DriftReport:
    """Give one site's drift."""
    try:
        reports = await _reports(request, site_name(site))
    except errors.StateUnavailable as problem:
        return DriftReport(site=site_name(site), state="unavailable", message=str(problem))
    if not reports:
        raise _no_window(site)
    return reports[0]


@route("DELETE /v1/drift/{site:path}", "admin", status_code=204)
async def empty_window(request: Request, site: _SiteInPath) -> None:
    """Empty a site's window, as after fixing its scanner."""
    with worker_of(request).deployments.use() as deployment:
        if not await deployment.drift.empty(site_name(site)):
            raise _no_window(site)
    await worker_of(request).audit.log("reset", caller_of(request).name, site=site_name(site))


@route("GET /v1/slides", "monitor", "review")
async def slides(
    request: Request,
    site: SiteName = "",
    slide: SlideName = "",
    patient: SlideName = "",
    limit: Annotated[int, Query(ge=1, le=MAX_SLIDES)] = 100,
) -> dict[Literal["slides"], list[SlideReport]]:
    """Give the quality checks of a site's slides, newest first, or of those with a known id."""
    ids = site_name(site), slide.strip() or None, patient.strip() or None
    found = await _ask(request, Windows.slides, *ids, limit)
    hidden = {} if caller_of(request).may("review") else {"slide": None, "patient": None}
    return {"slides": [replace(report, **hidden) for report in found]}


async def _reports(request: Request, site: str | None = None) -> list[DriftReport]:
    """Only a reviewer is told ids, which may be patients' or files' names."""
    reports: list[DriftReport] = await _ask(request, Windows.reports, site)
    return reports if caller_of(request).may("review") else list(map(without_ids, reports))


async def _ask(request: Request, work: Callable[..., Any], *args: object) -> Any:
    with worker_of(request).deployments.use() as deployment:
        return await deployment.drift.ask(work, *args)


def _no_window(site: str) -> errors.NotFound:
    return errors.NotFound(f'No site "{site_name(site)}" has sent anything to this model.')
