"""Jobs in the store, on a real SQLite file whose clock the tests move."""

from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest

from pcir.batch import BatchSummary
from pcir_serving.jobs.schemas import JobRequest
from pcir_serving.jobs.table import MAX_EXPIRIES, JobTable, Progress
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store

FIRST = SimpleNamespace(model="graph", revision="first")
SECOND = SimpleNamespace(model="graph", revision="second")
DONE = BatchSummary(0, 0, {})


class ClockedStore(Store):
    time = 0

    def now(self, connection):
        self.time += 0.001
        return self.time


@pytest.fixture
def store(tmp_path):
    with closing(ClockedStore(str(tmp_path))) as store:
        yield store


@pytest.fixture
def table(store):
    table = JobTable(store, Settings(max_ended_jobs=2, job_lease_seconds=20))
    add(table, "a")
    return table


def add(table, job, **request):
    return table.add(job, "scanner", JobRequest(**request), FIRST, Event())


def test_a_lease_is_one_workers_until_it_runs_out(store, table):
    first = table.claim(FIRST)
    store.time += 15
    assert table.renew(first, Progress(256, 1000))
    store.time += 15
    assert table.claim(FIRST) is None
    store.time += 15
    second = table.claim(FIRST)
    assert not table.renew(first, Progress(512, 1000))
    table.settle(first, "too late")
    assert table.renew(second, Progress())
    found = table.find("a")
    assert (found.state, found.done, found.total) == ("running", 256, 1000)


def test_a_job_waits_for_a_busy_server_of_its_own_revision(store, table):
    add(table, "b")
    assert table.claim(SECOND) is None
    first = table.claim(FIRST)
    for _ in range(3):
        store.time += 15
        assert table.renew(first, Progress())
        assert table.claim(SECOND) is None
    table.settle(first, DONE)
    assert table.claim(SECOND) is None
    assert table.claim(FIRST).job.id == "b"


def test_a_reloaded_server_starts_its_job_again(store, table):
    lease = table.claim(FIRST)
    table.renew(lease, Progress(256, 1000))
    table.settle(lease, None)
    store.time += 6
    table.claim(SECOND)
    assert (table.find("a").revision, table.find("a").done) == ("second", 0)


@pytest.mark.parametrize("difference", [{"false_alarm_rate": 0.2}, {"bundle": "another"}])
def test_another_server_never_scores_the_job(store, table, difference):
    store.time += 3600
    assert JobTable(store, Settings(**difference)).claim(SECOND) is None
    assert table.claim(FIRST).job.id == "a"


def test_a_path_is_left_to_a_server_that_may_read_it(store, tmp_path):
    allowed = JobTable(store, Settings(job_roots=(tmp_path,)))
    add(allowed, "a", path=str(tmp_path / "data"))
    assert JobTable(store, Settings(bundle="a copy")).claim(FIRST) is None
    assert allowed.claim(FIRST).job.id == "a"


def test_a_job_that_keeps_killing_its_worker_fails(store, table):
    for done in [*range(1, 5), *[4] * (MAX_EXPIRIES - 1)]:
        table.renew(table.claim(FIRST), Progress(done, 1000))
        store.time += 30
    assert table.claim(FIRST) is None
    assert "died 3 times" in table.find("a").message


def test_the_latest_ended_jobs_are_kept_and_any_whose_slides_are_not_yet_listed(table):
    for name in "bcde":
        add(table, name)
    table.settle(table.claim(FIRST), DONE)
    table.cancel("d", purge=False)
    for _ in "bc":
        table.settle(table.claim(FIRST), DONE)
    for name in "bc":
        table.mark_listed(name)
    assert table.prune() == ["d"]
    table.mark_listed("a")
    assert table.prune() == ["a"]
    assert [job.id for job in table.oldest_first()] == ["b", "c", "e"]
