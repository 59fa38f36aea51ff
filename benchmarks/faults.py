"""What a server does under overload, in a long run, and beside a job or a shadow.

    python benchmarks/faults.py DATA WORK [--parts overload endurance job shadow]

DATA, WORK and --bundle are as for speed.py. Each part starts its own server, with the defaults.
Give it an idle machine. Linux only.
"""

import asyncio
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import load
import uvloop
from contenders import Contenders, parser_for, write_manifest
from load import at_rate, in_turn, latency_ms, now, per_second, statuses, worker_mb

from pcir.data import Row
from pcir.imaging.decode import read_image
from pcir.imaging.tissue import is_background
from pcir_cli.local_server import Server, running_server

ONE_SLIDE = "?site=radboud&slide=one"  # So that its drift window counts every patch.
PAUSE = 0.02  # Between a live caller's requests.


@dataclass
class Bench:
    contenders: Contenders
    seconds: float
    patches: int

    @cached_property
    def rows(self) -> list[Row]:
        """Only tissue, as bare glass is kept out of drift."""
        rows = self.contenders.valid()[:1024]
        return [row for row in rows if not is_background(read_image(row.image))]

    def requests(self, size: int) -> list[bytes]:
        return load.forms([Path(row.image) for row in self.rows], size, ONE_SLIDE)

    def serving(self, *options: str | Path, model: str = "default") -> Any:
        return running_server(self.contenders.model(model), "--runtime", "cpu", *options)


def call(server: Server, path: str, method: str = "GET", **body: Any) -> httpx.Response:
    answer = httpx.request(method, server.url + path, trust_env=False, **body)
    return answer.raise_for_status()


def scored(replies: Sequence[load.Reply]) -> int:
    return sum(reply.status == 200 for reply in replies)


def waits(replies: Sequence[load.Reply]) -> str:
    return f"p50 {latency_ms(replies, 50):.1f} ms, p99 {latency_ms(replies, 99):.1f} ms"


async def overload(bench: Bench) -> None:
    """Five times capacity, and then the time until a lone caller's latency is back to normal."""
    singles = bench.requests(1)
    for size, clients in ((64, 4), (1, 16)):
        with bench.serving() as server:
            requests = bench.requests(size)
            capacity = per_second(await in_turn(server, requests, clients, bench.seconds / 4))
            idle = await in_turn(server, singles, 1, bench.seconds / 5, pause=PAUSE)
            before, ends = worker_mb(server), now() + bench.seconds
            flooding = asyncio.create_task(at_rate(server, requests, 5 * capacity, bench.seconds))
            await asyncio.sleep(bench.seconds)
            after = await in_turn(server, singles, 1, 9, pause=PAUSE)
            flood = await flooding
            print(
                f"{size} a request, capacity {capacity:.1f}/s, offered "
                f"{len(flood) / bench.seconds / capacity:.1f}×: {statuses(flood)}\n"
                f"  scored at {per_second(flood) / capacity:.2f} of capacity, {waits(flood)}; "
                f"429 in p50 {latency_ms(flood, 50, 429):.1f} ms, "
                f"p99 {latency_ms(flood, 99, 429):.1f} ms\n"
                f"  peak memory {before:.0f} MB before, {worker_mb(server):.0f} MB after\n"
                f"  normal latency {_normal_at(after, idle) - ends:.2f} s after its end"
            )


def _normal_at(replies: Sequence[load.Reply], idle: Sequence[load.Reply]) -> float:
    """When the first of ten requests in a row was sent that took under twice the idle p99."""
    limit = 2 * latency_ms(idle, 99) / 1e3
    normal = [reply.status == 200 and reply.answered - reply.sent < limit for reply in replies]
    starts = (replies[at].sent for at in range(len(replies) - 9) if all(normal[at : at + 10]))
    return next(starts, float("inf"))


async def endurance(bench: Bench) -> None:
    """INT8, 64 patches a request, with a new slide in each."""
    requests, tenth = bench.requests(64), -(-bench.patches // 640)
    with bench.serving(model="fast-int8") as server:
        replies, memory = [], []
        for step in range(10):
            renamed = [
                requests[number % len(requests)].replace(b"=one", b"=%d-%d" % (step, number), 1)
                for number in range(tenth)
            ]
            replies += await in_turn(server, renamed, 4, 600, count=tenth)
            memory.append(f"{worker_mb(server, 'VmRSS'):.0f}")
        print(
            f"{64 * scored(replies):,} patches at {64 * per_second(replies):,.0f}/s: "
            f"{statuses(replies)}\n  MB after each tenth: {' '.join(memory)}"
        )


async def job(bench: Bench) -> None:
    """One caller with a pause between requests: idle and beside a job, three turns each."""
    singles, turns, speeds = bench.requests(1), {"idle": [], "beside a job": []}, []
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_manifest(bench.rows, 20_000, Path(folder, "rows.csv"))
        with bench.serving("--job-roots", f"{folder},{bench.contenders.data.resolve()}") as server:
            for _ in range(3):
                turns["idle"] += await in_turn(server, singles, 1, bench.seconds, pause=PAUSE)
                made = call(server, "/v1/jobs", "POST", json={"path": str(manifest)})
                path = f"/v1/jobs/{made.json()['id']}"
                started = now()
                turns["beside a job"] += await in_turn(
                    server, singles, 1, bench.seconds, pause=PAUSE
                )
                ended = call(server, path).json()
                if ended["state"] != "running":
                    raise SystemExit(f"The job should still be running: {ended}")
                speeds.append(ended["done"] / (now() - started))
                call(server, path, "DELETE")
                await asyncio.sleep(1.5)
    for name, replies in turns.items():
        print(f"{name}: {waits(replies)}, {statuses(replies)}")
    ratio = latency_ms(turns["beside a job"], 99) / latency_ms(turns["idle"], 99)
    print(f"  p99 is {ratio:.2f}× idle; the job did {median(speeds):.0f} rows a second")


async def shadow(bench: Bench) -> None:
    """Half of capacity, one patch a request. The servers take turns, three each."""
    singles, candidate = bench.requests(1), bench.contenders.model("default")
    with ExitStack() as stack:
        servers = {0.0: stack.enter_context(bench.serving())}
        for share in (0.1, 1.0):
            options = "--shadow", candidate, f"--shadow-share={share}"
            servers[share] = stack.enter_context(bench.serving(*options))
        for server in servers.values():  # A server's first requests are slow.
            await in_turn(server, singles, 16, bench.seconds / 4)
            await asyncio.sleep(bench.seconds / 4)
        capacity = per_second(await in_turn(servers[0], singles, 16, bench.seconds / 2))
        turns = defaultdict(list)
        for _ in range(3):
            for share, server in servers.items():
                turns[share] += await at_rate(server, singles, capacity / 2, bench.seconds)
                await asyncio.sleep(1)  # A shadow finishes its queue.
        print(f"{capacity / 2:.0f} a second, no shadow: {waits(turns[0])}, {statuses(turns[0])}")
        for share in (0.1, 1.0):
            report = call(servers[share], "/v1/shadow").json()
            print(
                f"share {share}: {waits(turns[share])}, {statuses(turns[share])}\n"
                f"  p99 is {latency_ms(turns[share], 99) / latency_ms(turns[0], 99):.2f}× that "
                f"with no shadow; {sum(s['patches'] for s in report['sites']):,} "
                f"compared, {report['shed']:,} shed"
            )


def main() -> None:
    parts = {part.__name__: part for part in (overload, endurance, job, shadow)}
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=5, help="Of each load.")
    parser.add_argument("--patches", type=int, default=100_000, help="For endurance.")
    options = parser.parse_args()
    bench = Bench(
        Contenders(options.data, options.work, dict(options.bundle)),
        options.seconds,
        options.patches,
    )
    for name in options.parts:
        print(f"\n== {name}", flush=True)
        uvloop.run(parts[name](bench))


if __name__ == "__main__":
    main()
