"""Jobs in the store, on a real SQLite file whose clock the tests move."""

from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from pcir.batch import BatchSummary
from pcir_serving.jobs.schemas import JobRequest
from pcir_serving.jobs.table import MAX_LAPSES, JobTable, Progress
from pcir_serving.settings import Settings
from pcir_serving.state.schema import JOBS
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
    return table.add(job, JobRequest(**request), FIRST, Event())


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
    assert table.claim(FIRST).job == "b"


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
    assert table.claim(FIRST).job == "a"


def test_a_path_is_left_to_a_server_that_may_read_it(store, tmp_path):
    allowed = JobTable(store, Settings(job_roots=(tmp_path,)))
    add(allowed, "a", path=str(tmp_path / "data"))
    assert JobTable(store, Settings(bundle="a copy")).claim(FIRST) is None
    assert allowed.claim(FIRST).job == "a"


def test_a_job_is_seen_only_with_its_servers_keys(store, table):
    keyed, other = (JobTable(store, Settings(max_jobs=1), [key]) for key in (b"one", b"two"))
    add(keyed, "b")
    assert (table.states(), keyed.states(), other.states()) == (
        {"a": "queued"},
        {"b": "queued"},
        {},
    )
    assert (other.find("b"), other.cancel("b", purge=True), other.claim(FIRST)) == (None,) * 3
    assert table.find("b") is None
    assert keyed.claim(FIRST).job == "b"


def test_jobs_outlast_a_rotation_of_keys(store):
    old, both, new = (JobTable(store, Settings(), keys) for keys in ([b"1"], [b"1", b"2"], [b"2"]))
    add(old, "a")
    both.share_keys()
    assert new.states() == old.states() == {"a": "queued"}


def test_a_job_from_before_owners_is_still_seen_and_run(store, table):
    with store.transaction(write=True) as connection:
        connection.execute(sa.update(JOBS).values(owner=None, revision=None, served_as=None))
    keyed = JobTable(store, Settings(), [b"key"])
    assert keyed.claim(FIRST).job == "a"
    assert table.find("a").revision == "first"


def test_a_job_that_keeps_killing_its_worker_fails(store, table):
    for done in [*range(1, 5), *[4] * (MAX_LAPSES - 1)]:
        table.renew(table.claim(FIRST), Progress(done, 1000))
        store.time += 30
    assert table.claim(FIRST) is None
    assert "died 3 times" in table.find("a").message


def test_only_a_servers_latest_ended_jobs_are_kept(store, table):
    add(keyed := JobTable(store, Settings(), [b"key"]), "z")
    keyed.cancel("z", purge=False)
    for name in "bcd":
        add(table, name)
    table.cancel("c", purge=False)
    for _ in "ab":
        table.settle(table.claim(FIRST), DONE)
    assert table.prune() == ["c"]
    assert table.states() == {"a": "done", "b": "done", "d": "queued"}
    assert keyed.states() == {"z": "cancelled"}
