"""Pictures that the console cannot make itself. Nothing sent here is counted or kept."""

import asyncio
import base64
import io
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from PIL import Image

from pcir.bundle.neighbours import Neighbours
from pcir.errors import ImageError, PcirError
from pcir.imaging.patches import Patch, read_patch
from pcir_serving.access import needs
from pcir_serving.api.uploads import read_body
from pcir_serving.errors import NotFound, UnreadableImage
from pcir_serving.inference.admission import Claim
from pcir_serving.worker import worker_of

T = TypeVar("T")

router = APIRouter(include_in_schema=False)

_PREVIEW_SIDE = 256


@router.post("/v1/preview")
@needs("score")
async def preview(request: Request) -> Response:
    """Give the image in the body as a small square PNG, since browsers cannot show a TIFF."""

    def encode(patch: Patch) -> bytes:
        Image.fromarray(patch.pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    return Response(await _with_patch(request, _PREVIEW_SIDE, encode), media_type="image/png")


@router.post("/v1/preview/nearest")
@needs("score")
async def nearest(request: Request) -> list[dict[str, Any]]:
    """Give the bundle's kept training patches that are nearest to the image in the body."""
    with worker_of(request).deployments.use() as deployment:
        scorer = deployment.scorer

        def search(patch: Patch) -> list[dict[str, Any]]:
            try:
                kept = Neighbours(scorer.bundle)
            except PcirError as error:
                raise NotFound(str(error)) from None
            with deployment.batcher.runtime_lock:
                [embedding] = scorer.embed([patch.pixels])
            found = kept.nearest(embedding)
            return [vars(one) | {"jpeg": base64.b64encode(one.jpeg).decode()} for one in found]

        return await _with_patch(request, scorer.bundle.metadata.input_size, search)


async def _with_patch(request: Request, side: int, use: Callable[[Patch], T]) -> T:
    worker = worker_of(request)

    def work(image: bytes) -> T:
        patch = read_patch(image, side, max_side=worker.settings.max_side)
        if isinstance(patch, ImageError):
            raise UnreadableImage(f"The body cannot be shown: {patch}.")
        return use(patch)

    with Claim(worker.capacity) as claim:
        image = await read_body(request, claim)
        claim.grow(patches=1)  # So that more than their bytes bounds the images that wait.
        return await asyncio.wrap_future(worker.jobs.viewer_threads.submit(work, image))
