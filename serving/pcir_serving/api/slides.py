"""A scored slide's summary, files and pixels, under a job or under the worklist."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from pcir.errors import InputError
from pcir.slides import Box
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.jobs.slides import ScoredSlide
from pcir_serving.schemas import BINARY
from pcir_serving.worker import caller_of, worker_of

SlideFile = Literal["tiles.csv", "tiles.geojson", "regions.geojson", "overlay.png", "heatmap.png"]

_FILE_TYPES = {"csv": "text/csv", "geojson": "application/geo+json", "png": "image/png"}
_NOT_STORED = {"Cache-Control": "no-store"}  # Deleted pixels must not live on in a browser.
_ERRORS = errors.documented(errors.Conflict)


class RegionQuery(BaseModel, extra="forbid"):
    """A box in full-resolution pixels from the corner of the slide's bounds."""

    x: int = Field(ge=0)
    y: int = Field(ge=0)
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    size: int = Field(default=256, gt=0, le=1024, description="The picture's longer side.")


def only_own(request: Request) -> str | None:
    """Return the caller's name if it may see only what it submitted itself."""
    caller = caller_of(request)
    return None if caller.may("review") else caller.name


def file_answer(*media_types: str) -> dict[int | str, dict[str, Any]]:
    """Give the OpenAPI `responses` of a route that answers with a file."""
    return {200: {"content": {media_type: {"schema": BINARY} for media_type in media_types}}}


def add_slide_routes(
    router: APIRouter, path: str, find: Callable[..., Awaitable[ScoredSlide]]
) -> None:
    """Add the routes for the slide at `path`. `find` takes its parameters, and names the routes."""
    found, name = Depends(find), find.__name__

    @router.get(path, name=name, responses=_ERRORS)
    @needs("score")
    async def summary(slide: Annotated[ScoredSlide, found]) -> dict[str, Any]:
        """Give a slide's row and summary.json, with `has_pixels` and `pixels_message`."""
        return await asyncio.to_thread(slide.describe)

    @router.get(
        path + "/files/{name}",
        name=f"{name}_file",
        response_class=FileResponse,
        responses=file_answer(*_FILE_TYPES.values()) | _ERRORS,
    )
    @needs("score")
    async def file(slide: Annotated[ScoredSlide, found], name: SlideFile) -> FileResponse:
        """Give a file of a slide's results. heatmap.png shows tissue, so only a job keeps it."""
        if slide.folder is None or (name == "heatmap.png" and slide.is_deleted):
            raise errors.NotFound(slide.why_no_pixels())
        if not await asyncio.to_thread((slide.folder / name).is_file):
            raise errors.NotFound(f"The slide's {name} is gone.")
        media_type = _FILE_TYPES[name.rpartition(".")[2]]
        return FileResponse(slide.folder / name, headers=_NOT_STORED, media_type=media_type)

    @router.get(
        f"{path}/region",
        name=f"{name}_region",
        response_class=Response,
        responses=file_answer("image/jpeg") | _ERRORS,
    )
    @needs("score")
    async def region(
        request: Request,
        slide: Annotated[ScoredSlide, found],
        query: Annotated[RegionQuery, Query()],
    ) -> Response:
        """Give a part of a slide as a JPEG, for as long as the server has its pixels."""
        reading = worker_of(request).jobs.viewer_threads.submit(_region, request, slide, query)
        picture = await asyncio.wrap_future(reading)
        return Response(picture, headers=_NOT_STORED, media_type="image/jpeg")


def _region(request: Request, slide: ScoredSlide, query: RegionQuery) -> bytes:
    box = Box(query.x, query.y, query.width, query.height)
    worker_of(request).deployments.current.batcher.give_way()
    if reason := slide.why_no_pixels():
        raise errors.NotFound(reason)
    width, height = slide.summary["bounds"]["width"], slide.summary["bounds"]["height"]
    if box.x + box.width > width or box.y + box.height > height:
        raise errors.InvalidParameter(f"The box leaves the slide, which is {width}×{height}.")
    try:
        return slide.region(box, query.size)
    except InputError as error:
        raise errors.UnreadableImage(slide.files.as_uploaded(str(error))) from None
