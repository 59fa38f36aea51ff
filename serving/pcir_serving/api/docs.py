"""The interactive API docs at /docs. FastAPI's own page would load its scripts from a CDN."""

from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import FileResponse

from pcir_serving.errors import NotFound

_PACKAGES = {
    "docs.html": "pcir_serving.api",
    "docs.js": "pcir_serving.api",
    "swagger-ui-bundle.js": "fastapi_offline",
    "swagger-ui.css": "fastapi_offline",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def page() -> FileResponse:
    """Serve the page, which holds nothing secret."""
    return await asset("docs.html")


@router.get("/docs/{name}")
async def asset(name: str) -> FileResponse:
    """Serve one of the page's files from the installed package that ships it."""
    if name not in _PACKAGES:
        raise NotFound("No such file.")
    return FileResponse(str(files(_PACKAGES[name]) / "static" / name), headers=_HEADERS)
