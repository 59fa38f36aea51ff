"""Reads a request's body from the socket, stopping at the first limit that it passes."""

import asyncio
import io
import time
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from starlette.requests import Request

from pcir_serving.api.bodies import M, json_values, parse_json
from pcir_serving.errors import MalformedBody, SlowUpload, TooManyBytes, UnsupportedEncoding
from pcir_serving.inference.admission import Claim
from pcir_serving.monitoring import metrics
from pcir_serving.settings import MIB, Settings
from pcir_serving.worker import worker_of

T = TypeVar("T")
Args = TypeVarTuple("Args")

# A body this small is parsed in less time than it takes to hand it to a thread.
_INLINE_BYTES = 128 * 1024
_MIN_BYTES_A_SECOND = 8 * 1024
_UNPACKED_PIECE_BYTES = 256 * 1024
_MAX_JSON_VALUES = 2**18  # Each one that is invalid takes about a kilobyte to report.
# Not asyncio's shared threads, which may all be waiting for a state store that has hung.
_PARSERS = ThreadPoolExecutor(4, thread_name_prefix="parser")


def arriving(request: Request, max_bytes: int, settings: Settings) -> AsyncIterator[bytes]:
    """Yield the body, unpacked, in pieces that are not empty, while it keeps within the limits."""
    _declared_size(request, max_bytes)
    chunks = _received(request, max_bytes, settings)
    encoding = request.headers.get("content-encoding", "").strip().lower().removeprefix("x-")
    if encoding in ("br", "zstd", "compress") or "," in encoding:
        raise UnsupportedEncoding(f"The body is in {encoding[:50]}. Use gzip, deflate or none.")
    # Callers also put "identity", "binary" or "utf-8" there.
    return _unpacked(chunks, max_bytes) if encoding in ("gzip", "deflate") else chunks


async def _unpacked(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    stream, size = zlib.decompressobj(zlib.MAX_WBITS | 32), 0  # It takes a gzip or a zlib header.
    with suppress(zlib.error):
        async for chunk in chunks:
            while piece := stream.decompress(chunk, _UNPACKED_PIECE_BYTES):
                chunk, size = stream.unconsumed_tail, size + len(piece)
                _check_size(size, max_bytes)
                yield piece
                await asyncio.sleep(0)  # One chunk may unpack to the whole limit.
            if stream.unused_data:
                break
    if stream.unused_data or not stream.eof:
        raise MalformedBody("The body is not the one whole stream that its Content-Encoding says.")


async def _received(request: Request, max_bytes: int, settings: Settings) -> AsyncIterator[bytes]:
    clock = asyncio.get_running_loop().time
    size, has_more = 0, True
    waited = 0.0  # Only time spent waiting is the sender's.
    while has_more:
        # An archive may be many requests' worth, and gets the time for each that it has sent.
        for_all = settings.max_upload_seconds * (1 + size // settings.max_request_bytes)
        for_so_much = settings.max_stall_seconds + size / _MIN_BYTES_A_SECOND
        timeout = min(settings.max_stall_seconds, for_all - waited, for_so_much - waited)
        asked_at = clock()
        try:
            async with asyncio.timeout(timeout):
                message = await request.receive()
        except TimeoutError:
            raise SlowUpload(
                f"The body stalled or came too slowly: {size:,} bytes in "
                f"{waited + timeout:.0f} s. Send less at a time."
            ) from None
        if message["type"] == "http.disconnect":
            raise MalformedBody("The connection closed before the body was whole.")
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        size, waited = size + len(chunk), waited + clock() - asked_at
        _check_size(size, max_bytes)
        if chunk:
            yield chunk


async def read_body(request: Request, claim: Claim) -> bytes:
    """Give a scoring request's body, taking room in the queue as it arrives."""
    settings, body, started = worker_of(request).settings, io.BytesIO(), time.perf_counter()
    claim.capacity.check(size=_declared_size(request, settings.max_request_bytes), patches=1)
    async for chunk in arriving(request, settings.max_request_bytes, settings):
        claim.grow(size=len(chunk))
        body.write(chunk)
    metrics.READ_SECONDS.observe(time.perf_counter() - started)
    return body.getvalue()


async def read_json(request: Request, model: type[M], max_bytes: int) -> M:
    """Read and validate a JSON body. FastAPI would read it with no limit, and before the key."""
    settings = worker_of(request).settings
    body = b"".join([chunk async for chunk in arriving(request, max_bytes, settings)])
    if json_values(body) > _MAX_JSON_VALUES:
        raise TooManyBytes(f"The JSON has over {_MAX_JSON_VALUES:,} values. Send less at a time.")
    return await run_parser(len(body), parse_json, body, model)


async def run_parser(size: int, parse: Callable[[*Args], T], *args: *Args) -> T:
    """Run what parses a body of this size: on a thread, if it would hold up the event loop."""
    if size <= _INLINE_BYTES:
        return parse(*args)
    return await asyncio.wrap_future(_PARSERS.submit(parse, *args))


def _declared_size(request: Request, max_bytes: int) -> int:
    """What the caller declares can only bring a refusal forward. What arrives is counted anyway."""
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared, max_bytes)
    return declared


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooManyBytes(
            f"The body is over the limit of {max_bytes / MIB:g} MiB. Send less at a time. "
            "For a whole slide, use `pcir slide` or a job."
        )
