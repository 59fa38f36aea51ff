"""Reads a request's body from the socket, stopping at the first limit that it passes."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from pcir_serving.admission import Claim
from pcir_serving.bodies import Upload, body_for
from pcir_serving.problems import MalformedBody, SlowUpload, TooManyBytes
from pcir_serving.settings import Settings

# The headers in a body this small are read in less time than it takes to hand them to a thread.
_INLINE_BYTES = 128 * 1024


async def read_upload(request: Request, claim: Claim, settings: Settings) -> Upload:
    # What the caller declares can only bring a refusal forward. What arrives is counted anyway.
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared, settings)
    claim.capacity.check(size=declared, patches=1)

    body = body_for(request.headers.get("content-type"), settings)
    try:
        async with asyncio.timeout(settings.max_upload_seconds):
            async for chunk in request.stream():
                _check_size(claim.size + len(chunk), settings)
                claim.grow(size=len(chunk))
                body.feed(chunk)
    except TimeoutError:
        raise SlowUpload(
            f"The body took over {settings.max_upload_seconds:g} s to arrive. "
            "Send fewer patches at a time."
        ) from None
    except ClientDisconnect:
        raise MalformedBody("The connection closed before the body was whole.") from None

    upload = body.finish() if claim.size <= _INLINE_BYTES else await asyncio.to_thread(body.finish)
    claim.grow(patches=len(upload.items))
    return upload


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_request_bytes:
        raise TooManyBytes(
            f"The body is over the limit of {settings.max_request_mib:g} MiB. "
            "Send fewer patches at a time."
        )
