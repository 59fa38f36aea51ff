"""Reads a request's body from the socket, stopping at the first limit that it passes."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from pcir_serving.api.bodies import Upload, body_for
from pcir_serving.errors import MalformedBody, SlowUpload, TooManyBytes
from pcir_serving.inference.admission import Claim
from pcir_serving.settings import MIB, Settings

# The headers in a body this small are read in less time than it takes to hand them to a thread.
_INLINE_BYTES = 128 * 1024
_MIN_BYTES_A_SECOND = 8 * 1024


async def read_upload(request: Request, claim: Claim, settings: Settings) -> Upload:
    claim.capacity.check(size=_declared_size(request, settings.max_request_bytes), patches=1)
    body = body_for(request.headers.get("content-type"), settings)
    async for chunk in arriving(request, settings.max_request_bytes, settings):
        claim.grow(size=len(chunk))
        body.feed(chunk)
    upload = body.finish() if claim.size <= _INLINE_BYTES else await asyncio.to_thread(body.finish)
    claim.grow(patches=len(upload.items))
    return upload


async def arriving(request: Request, max_bytes: int, settings: Settings) -> AsyncIterator[bytes]:
    """The body in pieces, for as long as it is within its size and keeps coming."""
    _declared_size(request, max_bytes)
    clock = asyncio.get_running_loop().time
    chunks, size, waited = request.stream(), 0, 0.0  # Only time spent waiting is the sender's.
    while True:
        # An archive may be many requests' worth, and gets the time for each that it has sent.
        for_all = settings.max_upload_seconds * (1 + size // settings.max_request_bytes)
        for_so_much = settings.max_stall_seconds + size / _MIN_BYTES_A_SECOND
        patience = min(settings.max_stall_seconds, for_all - waited, for_so_much - waited)
        asked_at = clock()
        try:
            async with asyncio.timeout(patience):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise SlowUpload(
                f"The body stalled or came too slowly: {size:,} bytes in "
                f"{waited + patience:.0f} s. Send less at a time."
            ) from None
        except ClientDisconnect:
            raise MalformedBody("The connection closed before the body was whole.") from None
        if chunk is None:
            return
        size, waited = size + len(chunk), waited + clock() - asked_at
        _check_size(size, max_bytes)
        yield chunk


def _declared_size(request: Request, max_bytes: int) -> int:
    """What the caller declares can only bring a refusal forward. What arrives is counted anyway."""
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared, max_bytes)
    return declared


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooManyBytes(
            f"The body is over the limit of {max_bytes / MIB:g} MiB. Send less at a time."
        )
