"""The order in which work is taken, seen through a real scorer that can be held still."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from pcir import Scorer
from pcir.data import Row
from pcir_serving.inference import batcher
from pcir_serving.inference.batcher import Batcher, Task
from tests.serving.calls import PATIENCE


class HeldScorer(Scorer):
    def __init__(self, scorer):
        super().__init__(scorer.bundle, scorer.runtime)
        self.batches = []
        self.held = []
        self.release = threading.Event()

    def prepare(self, row, **options):
        if row.path == "held":
            self.held.append(row)
            assert self.release.wait(PATIENCE)
        return super().prepare(row, **options)

    def assess(self, batch):
        names = [item.row.path for item in batch]
        self.batches.append(names)
        if "poison" in names:
            raise RuntimeError("the runtime failed")
        return super().assess(batch)


class Bench:
    def __init__(self, scorer, patch):
        self.scorer = HeldScorer(scorer)
        self.batcher = Batcher(self.scorer, 4096)
        self.patch = patch

    async def send(self, name, count=1, pixels=1):
        call = asyncio.ensure_future(
            self.batcher.score([Task(Row(name, self.patch), pixels)] * count)
        )
        await asyncio.sleep(0.001)
        return call

    async def until_held(self, threads):
        while len(self.scorer.held) < threads:
            await asyncio.sleep(0.01)

    @asynccontextmanager
    async def busy(self):
        for threads in (1, 2):
            await self.send("held")
            await self.until_held(threads)
        yield
        self.scorer.release.set()


@pytest.fixture
def run(scorer, normals):
    async def play(scenario):
        bench = Bench(scorer, normals[0])
        try:
            await asyncio.wait_for(scenario(bench), PATIENCE)
        finally:
            bench.scorer.release.set()
            await bench.batcher.close()
        return [batch for batch in bench.scorer.batches if "held" not in batch]

    return lambda scenario: asyncio.run(play(scenario))


def test_a_small_request_is_in_the_next_batch_after_a_large_one(run, scorer):
    async def scenario(bench):
        async with bench.busy():
            calls = [await bench.send("large", 200), await bench.send("small", 2)]
        assert [len(await call) for call in calls] == [200, 2]

    batches = run(scenario)
    [shared] = [batch for batch in batches if "small" in batch]
    assert shared[:4] == ["large", "small", "large", "small"]
    assert max(map(len, batches)) == scorer.runtime.max_batch


def test_a_lone_request_is_shared_between_the_free_threads(run):
    async def scenario(bench):
        await asyncio.sleep(0.1)  # Until both threads wait for work.
        call = await bench.send("held", 2)
        await bench.until_held(2)
        bench.scorer.release.set()
        assert len(await call) == 2

    run(scenario)


def test_huge_images_leave_a_thread_free(run):
    async def scenario(bench):
        huge = await bench.send("held", 3, pixels=4096 * 4096)
        await bench.until_held(1)
        await (await bench.send("small"))
        assert len(bench.scorer.held) == 1
        bench.scorer.release.set()
        assert len(await huge) == 3

    assert run(scenario) == [["small"]]


def test_an_error_in_a_batch_reaches_only_the_request_that_caused_it(run):
    async def scenario(bench):
        async with bench.busy():
            calls = [await bench.send(name) for name in ("before", "poison", "after")]
        before, poison, after = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(poison, RuntimeError)
        assert before[0].result.status == after[0].result.status == "ok"

    assert run(scenario)[0] == ["before", "poison", "after"]


def test_a_cancelled_request_is_not_scored(run):
    async def scenario(bench):
        async with bench.busy():
            (await bench.send("cancelled", 50)).cancel()
            kept = await bench.send("kept")
        await kept

    assert run(scenario) == [["kept"]]


def test_a_job_waits_for_requests_and_then_goes_a_patch_at_a_time(run, monkeypatch):
    monkeypatch.setattr(batcher, "_JOBS_WAIT_SECONDS", PATIENCE)
    monkeypatch.setattr(batcher, "_QUIET_SECONDS", PATIENCE)

    async def scenario(bench):
        batch = [bench.scorer.prepare(Row("job", bench.patch))] * 2
        async with bench.busy():
            job = asyncio.ensure_future(
                asyncio.to_thread(bench.batcher.assess_in_background, batch)
            )
            await asyncio.sleep(0.05)
            await bench.send("live")
        assert len(await job) == 2

    assert run(scenario) == [["live"], ["job"], ["job"]]


def test_a_job_does_not_starve(run):
    async def scenario(bench):
        batch = [bench.scorer.prepare(Row("job", bench.patch))]
        async with bench.busy():
            await asyncio.to_thread(bench.batcher.assess_in_background, batch)

    assert run(scenario) == [["job"]]
