"""The time of the worklist's first page with 1,000 and with 100,000 slides, through real servers.

    python benchmarks/worklist.py BUNDLE [--postgres EMPTY_URL EMPTY_URL]

The rows are made up: five sites, three revisions, 200 slides a day, and one in ten unreviewed.
"""

import argparse
import hashlib
import json
import random
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import sqlalchemy as sa

from pcir.display import text_table
from pcir.parallel import batched
from pcir_cli.local_server import running_server
from pcir_serving.state.schema import WORKLIST
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import DAY, ListedSlide, WorklistTable

SIZES, REPEATS, START = (1_000, 100_000), 30, 1_767_225_600  # 1 January 2026.
PAGES = {
    "All slides": "",
    "Unreviewed": "?state=unreviewed",
    "Unreviewed at one site": "?state=unreviewed&site=site-3&limit=20",
    "One site": "?site=site-3",
    "One day": "?since=2026-01-02&until=2026-01-02",
    "Since the first day": "?since=2026-01-01",
}


def fill(state: str, size: int) -> None:
    """Copy a row that the server's own code wrote, which is quicker than adding each in turn."""
    names = dict.fromkeys(["slide", "path", "file", "folder", "site", "model", "revision"], "x")
    facts = {"quality": "ok", "slide_score": 0.0, "scored_at": "2026-01-01T00:00:00+00:00"}
    rng, rows = random.Random(0), []
    with closing(Store(state)) as store:
        WorklistTable(store).put(ListedSlide(**names, **facts, job="", is_upload=False), None)
        with store.transaction(write=True) as connection:
            first = dict(connection.execute(sa.select(WORKLIST)).mappings().one())
            connection.execute(sa.delete(WORKLIST))
        for number in range(size):
            id, age = hashlib.md5(b"%d" % number).hexdigest(), 3 * number // size
            shown = {"id": id, "site": f"site-{number % 5}", "revision": f"{age:012}"}
            row = shown | {"slide_hash": id, "revision_rank": -age, "rank": rng.gauss()}
            row |= {"scored_at": START + number * DAY / 200, "is_reviewed": rng.random() > 0.1}
            rows.append(first | row | {"entry": json.dumps(json.loads(first["entry"]) | shown)})
        for batch in batched(rows, 5000):
            with store.transaction(write=True) as connection:
                connection.execute(sa.insert(WORKLIST), batch)
        if not store.is_local:
            with store.transaction() as connection:
                connection.exec_driver_sql("ANALYZE")  # As autovacuum soon would.


def main(bundle: Path, states: list[str]) -> None:
    with ExitStack() as stack:
        clients = []
        for state, size in zip(states, SIZES, strict=True):
            fill(state, size)
            server = stack.enter_context(running_server(bundle, "--workers=1", "--state", state))
            clients.append(stack.enter_context(httpx.Client(base_url=server.url, trust_env=False)))
        table = [["first page", *(f"{size:,} slides" for size in SIZES), "ratio"]]
        for name, query in PAGES.items():
            turns = [
                [
                    client.get(f"/v1/worklist{query}").raise_for_status().elapsed
                    for client in clients
                ]
                for _ in range(REPEATS)
            ]
            few, many = (
                1000 * statistics.median(t).total_seconds() for t in zip(*turns, strict=True)
            )
            table.append([name, f"{few:.1f} ms", f"{many:.1f} ms", f"{many / few:.2f}"])
    print(text_table(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--postgres", nargs=2, metavar="URL", help="Two empty databases.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.bundle, arguments.postgres or [f"{folder}/{size}" for size in SIZES])
