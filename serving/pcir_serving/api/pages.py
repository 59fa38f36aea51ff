"""The console and the interactive API docs, with the routes that are there for their sake."""

import asyncio
import base64
import io
from collections.abc import Callable
from importlib.resources import files

from fastapi import Request, Response
from fastapi.responses import FileResponse, JSONResponse
from PIL import Image
from pydantic.json_schema import models_json_schema

from pcir.bundle.neighbours import Neighbours
from pcir.errors import ImageError, PcirError
from pcir.imaging.patches import Patch, read_patch
from pcir_serving.api.app import ANYONE, MODELS, app, route
from pcir_serving.api.uploads import read_body
from pcir_serving.errors import NotFound, UnreadableImage
from pcir_serving.inference.admission import Claim
from pcir_serving.worker import caller_of, worker_of

# Listed once, so that no path from a request ever reaches the file system. Swagger UI's files are
# among them, since FastAPI's own page would load those from a CDN.
_FILES = {
    file.name: str(file)
    for package in ("fastapi_offline", "pcir_serving.console")
    for file in (files(package) / "static").iterdir()
}
_PAGES = {"/": "index.html", "/docs": "docs.html"}
_PREVIEW_SIDE = 256
_DOCS_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:"
# With no trusted type allowed, the browser refuses every way of turning a string into markup.
_CONSOLE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_BOTH_POLICIES = "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


@route("GET /", ANYONE, include_in_schema=False)
@route("GET /docs", ANYONE, include_in_schema=False)
@route("GET /console/{name}", ANYONE, include_in_schema=False)
async def page(request: Request) -> Response:
    """Give the console, the interactive API docs, or one of their files."""
    name = request.path_params.get("name") or _PAGES[request.scope["pcir.path"]]
    if name not in _FILES:
        raise NotFound("The console has no such file.")
    policy = _DOCS_POLICY if name == "docs.html" else _CONSOLE_POLICY
    headers = {
        "Content-Security-Policy": f"{policy}; {_BOTH_POLICIES}",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",  # An upgrade would otherwise mix old scripts with new.
    }
    return FileResponse(_FILES[name], headers=headers)


@route("GET /v1/whoami", "score", "monitor")
async def whoami(request: Request) -> dict[str, str | bool]:
    """Give the `name` and the `role` of the request's key, and whether it `has_key` at all."""
    return caller_of(request)._asdict() | {"has_key": worker_of(request).settings.has_keys}


@route("GET /openapi.json", "score", "monitor", include_in_schema=False)
async def schema() -> Response:
    """Give the OpenAPI schema."""
    components, reference = app.openapi()["components"], "#/components/schemas/{model}"
    _, read = models_json_schema([(each, "validation") for each in MODELS], ref_template=reference)
    components["schemas"] |= read["$defs"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return JSONResponse(app.openapi())


@route("POST /v1/preview", "score", include_in_schema=False)
async def preview(request: Request) -> Response:
    """Give the image in the body as a small square PNG, since browsers cannot show a TIFF."""

    def encode(patch: Patch) -> Response:
        Image.fromarray(patch.pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        return Response(file.getvalue(), media_type="image/png")

    return await _with_patch(request, _PREVIEW_SIDE, encode)


@route("POST /v1/preview/nearest", "score", include_in_schema=False)
async def nearest(request: Request) -> Response:
    """Give the bundle's kept training patches that are nearest to the image in the body."""
    deployment = worker_of(request).deployments.current

    def search(patch: Patch) -> Response:
        try:
            kept = Neighbours(deployment.scorer.bundle)
        except PcirError as error:
            raise NotFound(str(error)) from None
        with deployment.batcher.runtime_lock:
            found = kept.nearest(*deployment.scorer.embed([patch.pixels]))
        return JSONResponse([vars(n) | {"jpeg": base64.b64encode(n.jpeg).decode()} for n in found])

    return await _with_patch(request, deployment.scorer.bundle.metadata.input_size, search)


async def _with_patch(request: Request, side: int, use: Callable[[Patch], Response]) -> Response:
    """Nothing that is sent here is counted or kept."""
    worker = worker_of(request)

    def work(image: bytes) -> Response:
        patch = read_patch(image, side, max_side=worker.settings.max_side)
        if isinstance(patch, ImageError):
            raise UnreadableImage(f"The body cannot be shown: {patch}.")
        return use(patch)

    with Claim(worker.capacity) as claim:
        image = await read_body(request, claim)
        claim.grow(patches=1)  # So that more than their bytes bounds the images that wait.
        return await asyncio.wrap_future(worker.jobs.viewer_threads.submit(work, image))
