"""Bounded loads on a loopback port.

The load shares its cores with the server, so requests are built beforehand and answers are not
parsed past their status and length.
"""

import asyncio
import io
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir_cli.local_server import Server

HOST = "127.0.0.1"
NO_ANSWER, REFUSED = 0, -1  # Statuses: the connection broke, or was never made.

_MAX_CONNECTIONS = 4096
_PATIENCE_SECONDS = 30
# Workers share out connections, not requests. Kept for ever, an unlucky split would last the run.
_BYTES_A_CONNECTION = 256 * 1024
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_BOUNDARY = b"a5c1f0e27b9d4863"

now = time.perf_counter


class Reply(NamedTuple):
    status: int
    sent: float
    answered: float


def head(length: int, query: str = "", kind: str = "application/octet-stream") -> bytes:
    lines = [f"POST /v1/score{query} HTTP/1.1", f"Host: {HOST}", f"Content-Type: {kind}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def forms(files: Sequence[Path], size: int, query: str = "") -> list[bytes]:
    """Requests of `size` files each, as a form that both pcir and the peer take."""
    part = b'--%b\r\nContent-Disposition: form-data; name="images"; filename="%b"\r\n'
    part += b"Content-Type: image/jpeg\r\n\r\n%b\r\n"
    parts = [part % (_BOUNDARY, file.name.encode(), file.read_bytes()) for file in files]
    kind = f"multipart/form-data; boundary={_BOUNDARY.decode()}"
    bodies = [
        b"".join([*parts[at : at + size], b"--%b--\r\n" % _BOUNDARY])
        for at in range(0, len(parts) - size + 1, size)
    ]
    return [head(len(body), query, kind) + body for body in bodies]


def arrays(pixels: NDArray[np.uint8], size: int) -> list[bytes]:
    """Requests of `size` decoded patches each, as `.npy`."""
    requests = []
    for at in range(0, len(pixels) - size + 1, size):
        np.save(body := io.BytesIO(), pixels[at : at + size])
        requests.append(head(body.tell()) + body.getvalue())
    return requests


async def connect(server: Server) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection(HOST, int(server.url.rpartition(":")[2]))


async def read_answer(reader: asyncio.StreamReader) -> int:
    """Its status."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(_LENGTH.search(headers)[1]))
    except (OSError, EOFError):
        return NO_ANSWER
    return int(headers[9:12])


class Client:
    """One caller, with one request out at a time."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._writer: asyncio.StreamWriter | None = None

    async def send(self, request: bytes) -> Reply:
        sent = now()
        if self._writer is None or self._reader.at_eof():
            self.close()
            try:
                self._reader, self._writer = await connect(self._server)
            except OSError:
                return Reply(REFUSED, sent, now())
            self._bytes = 0
        with suppress(RuntimeError):  # uvloop's way to say that it is closed, as the read will.
            self._writer.write(request)
        reply = Reply(await read_answer(self._reader), sent, now())
        self._bytes += len(request)
        if reply.status == NO_ANSWER or self._bytes > _BYTES_A_CONNECTION:
            self.close()
        return reply

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


async def in_turn(
    server: Server,
    requests: Sequence[bytes],
    clients: int,
    seconds: float,
    *,
    count: int = sys.maxsize,
    pause: float = 0,
) -> list[Reply]:
    """Each client sends a request `pause` after its last answer, to the end of time or count."""
    replies: list[Reply] = []
    remaining, deadline = islice(cycle(requests), count), now() + seconds

    async def keep_sending(client: Client) -> None:
        while now() < deadline and (request := next(remaining, None)):
            replies.append(reply := await client.send(request))
            if reply.status == REFUSED:
                break
            if pause:
                await asyncio.sleep(pause)
        client.close()

    await asyncio.gather(*(keep_sending(Client(server)) for _ in range(clients)))
    return replies


async def at_rate(
    server: Server, requests: Sequence[bytes], rate: float, seconds: float
) -> list[Reply]:
    """`rate` requests a second, whether or not earlier ones have been answered.

    Fewer are sent if all the connections allowed are waiting.
    """
    idle = [Client(server) for _ in range(_MAX_CONNECTIONS)]

    async def send(client: Client, request: bytes) -> Reply:
        reply = await client.send(request)
        idle.append(client)
        return reply

    sending, started = [], now()
    for number, request in enumerate(islice(cycle(requests), int(rate * seconds))):
        if (early := started + number / rate - now()) > 0:
            await asyncio.sleep(max(early, 0.002))
        if idle:
            sending.append(asyncio.create_task(send(idle.pop(), request)))
    replies = await asyncio.gather(*sending)
    for client in idle:
        client.close()
    return replies


def per_second(replies: Sequence[Reply]) -> float:
    """Successful requests, from the first one sent to the last answer."""
    span = max(reply.answered for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.status == 200 for reply in replies) / span


def latency_ms(replies: Sequence[Reply], percentile: float, status: int = 200) -> float:
    waits = [reply.answered - reply.sent for reply in replies if reply.status == status]
    return 1e3 * float(np.percentile(waits, percentile)) if waits else math.nan


def statuses(replies: Sequence[Reply]) -> str:
    names = {NO_ANSWER: "no answer", REFUSED: "refused"}
    counts = Counter(reply.status for reply in replies)
    return ", ".join(f"{n:,} × {names.get(status, status)}" for status, n in counts.most_common())


def cpu_seconds(server: Server) -> float:
    """Sum the CPU time that a server's workers have used."""
    return sum(sum(worker.cpu_times()[:2]) for worker in server.workers())


def worker_mb(server: Server, field: str = "VmHWM") -> float:
    """The largest worker's resident memory: its peak so far, or with `VmRSS` its present."""
    texts = [Path(f"/proc/{worker.pid}/status").read_text() for worker in server.workers()]
    return max(int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in texts) * 1024 / 1e6
