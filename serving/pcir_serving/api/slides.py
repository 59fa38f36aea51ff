"""A scored slide's summary, files and pixels, under a job or under the worklist."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import NonNegativeInt, PositiveInt

from pcir.slides import Box
from pcir_serving import errors
from pcir_serving.api.app import route
from pcir_serving.jobs.slides import ScoredSlide
from pcir_serving.worker import caller_of, worker_of

SlideFile = Literal["tiles.csv", "tiles.geojson", "regions.geojson", "overlay.png", "heatmap.png"]

_FILE_TYPES = {"csv": "text/csv", "geojson": "application/geo+json", "png": "image/png"}
_NOT_STORED = {"Cache-Control": "no-store"}  # Deleted pixels must not live on in a browser.


def only_own(request: Request) -> str | None:
    """Return the caller's name if it may see only what it submitted itself."""
    caller = caller_of(request)
    return None if caller.may("review") else caller.name


def add_slide_routes(path: str, find: Callable[..., Awaitable[ScoredSlide]]) -> None:
    """Add the routes for the slide at `path`. `find` takes its parameters, and names the routes."""
    found, name = Depends(find), find.__name__
    slide_route = partial(route, role="score", raises=[errors.Conflict])

    @slide_route(f"GET {path}", name=name)
    async def summary(slide: Annotated[ScoredSlide, found]) -> dict[str, Any]:
        """Give a slide's row and summary.json, with `has_pixels` and `pixels_message`."""
        return await asyncio.to_thread(slide.describe)

    @slide_route(f"GET {path}/files/{{name}}", name=f"{name}_file", gives=[*_FILE_TYPES.values()])
    async def file(slide: Annotated[ScoredSlide, found], name: SlideFile) -> FileResponse:
        """Give a file of a slide's results. heatmap.png shows tissue, so only a job keeps it."""
        if slide.folder is None or (name == "heatmap.png" and slide.is_deleted):
            raise errors.NotFound(slide.why_no_pixels())
        if not await asyncio.to_thread((slide.folder / name).is_file):
            raise errors.NotFound(f"The slide's {name} is gone.")
        media_type = _FILE_TYPES[name.rpartition(".")[2]]
        return FileResponse(slide.folder / name, headers=_NOT_STORED, media_type=media_type)

    @slide_route(f"GET {path}/region", name=f"{name}_region", gives=["image/jpeg"])
    async def region(
        request: Request,
        slide: Annotated[ScoredSlide, found],
        x: NonNegativeInt,
        y: NonNegativeInt,
        width: PositiveInt,
        height: PositiveInt,
        size: Annotated[int, Query(gt=0, le=1024, description="The picture's longer side.")] = 256,
    ) -> Response:
        """Give a JPEG of a box, in full-resolution pixels from the corner of the slide's bounds."""
        worker = worker_of(request)

        def read() -> bytes:
            worker.deployments.current.batcher.give_way()
            return slide.region(Box(x, y, width, height), size)

        picture = await asyncio.wrap_future(worker.jobs.viewer_threads.submit(read))
        return Response(picture, headers=_NOT_STORED, media_type="image/jpeg")
