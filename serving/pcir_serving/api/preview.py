"""Converts a patch to PNG for the console, since browsers cannot show a TIFF."""

import asyncio
import io

from fastapi import APIRouter, Request, Response
from PIL import Image

from pcir.errors import ImageError
from pcir.imaging.patches import read_patch
from pcir_serving.api.uploads import read_body
from pcir_serving.errors import UnreadableImage
from pcir_serving.worker import worker_of

router = APIRouter(include_in_schema=False)

_SIDE = 256


@router.post("/v1/preview")
async def preview(request: Request) -> Response:
    """Give the image in the body as a small square PNG. Nothing is scored or kept."""
    worker = worker_of(request)

    def convert(image: bytes) -> bytes:
        patch = read_patch(image, _SIDE, max_side=worker.settings.max_side)
        if isinstance(patch, ImageError):
            raise UnreadableImage(f"The body cannot be shown: {patch}.")
        Image.fromarray(patch.pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    with worker.capacity.claim() as claim:
        image = await read_body(request, claim, worker.settings)
        png = await asyncio.wrap_future(worker.jobs.viewer_threads.submit(convert, image))
    return Response(png, media_type="image/png")
