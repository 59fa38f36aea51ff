"""The console: a page for people, which calls the API as any other client does.

Nothing served here is secret or varies, so `router` needs no API key.
"""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from pcir_serving.errors import NotFound

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # An upgrade would otherwise mix old scripts with new.
}
# Read once, so that no path from a request ever reaches the file system.
_FILES = {file.name: file.read_bytes() for file in (files(__name__) / "static").iterdir()}


@router.get("/")
async def console() -> Response:
    """Give the console."""
    return await console_file("index.html")


@router.get("/console/{name}")
async def console_file(name: str) -> Response:
    """Give one of the console's scripts, styles or pictures."""
    if name not in _FILES:
        raise NotFound("The console has no such file.")
    return Response(_FILES[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)
