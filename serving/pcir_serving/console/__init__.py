"""The console: a page for people, which calls the API as any other client does.

Nothing served here is secret or varies, so `router` needs no API key.
"""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from fastapi import APIRouter, Response

__all__ = ["router"]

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
    "Cache-Control": "no-cache",  # Or an upgrade would mix old scripts with new.
}


def _endpoint(file: Traversable) -> Callable[[], Awaitable[Response]]:
    content, media_type = file.read_bytes(), _MEDIA_TYPES[PurePath(file.name).suffix]

    async def console() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return console


def _router() -> APIRouter:
    """A route for each file, so that no path from a request ever reaches the file system."""
    router = APIRouter(include_in_schema=False)
    for file in (files(__name__) / "static").iterdir():
        if PurePath(file.name).suffix in _MEDIA_TYPES:
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            router.add_api_route(path, _endpoint(file))
    return router


router = _router()
