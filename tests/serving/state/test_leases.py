"""Jobs in the store, on a real SQLite file whose clock the tests move."""

import os
from contextlib import closing

import pytest

from pcir.batch import BatchSummary
from pcir_serving.jobs.files import JobFiles, sweep
from pcir_serving.schemas import JobRequest
from pcir_serving.settings import Settings
from pcir_serving.state.jobs import MAX_LAPSES, JobTable
from pcir_serving.state.store import Store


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
    table.add("a", JobRequest(), "model")
    return table


def test_a_lease_is_one_workers_until_it_runs_out(store, table):
    first = table.claim("model")
    store.time += 15
    assert table.renew(first, 256, 1000)
    store.time += 15
    assert table.claim("model") is None
    store.time += 15
    second = table.claim("model")
    assert not table.renew(first, 512, 1000)
    table.settle(first, "too late")
    assert table.renew(second, 0, None)
    found = table.find("a")
    assert (found.state, found.done, found.total) == ("running", 256, 1000)


def test_a_job_waits_for_a_busy_server_of_its_own_model(store, table):
    table.add("b", JobRequest(), "model")
    assert table.claim("other") is None
    first = table.claim("model")
    for _ in range(3):
        store.time += 15
        assert table.renew(first, 0, None)
        assert table.claim("other") is None
    table.settle(first, BatchSummary(0, 0, {}))
    assert table.claim("other") is None
    assert table.claim("model").job == "b"


def test_another_model_starts_from_nothing(store, table):
    lease = table.claim("model")
    table.renew(lease, 256, 1000)
    table.settle(lease, None)
    store.time += 6
    table.claim("newer")
    assert (table.find("a").model, table.find("a").done) == ("newer", 0)


def test_a_job_that_keeps_killing_its_worker_fails(store, table):
    for done in [*range(1, 5), *[4] * (MAX_LAPSES - 1)]:
        table.renew(table.claim("model"), done, 1000)
        store.time += 30
    assert table.claim("model") is None
    assert "died 3 times" in table.find("a").message


def test_only_the_latest_ended_jobs_are_kept(table):
    for name in "bcd":
        table.add(name, JobRequest(), "model")
    table.cancel("c", purge=False)
    for _ in "ab":
        table.settle(table.claim("model"), BatchSummary(0, 0, {}))
    assert table.states() == {"a": "done", "b": "done", "d": "queued"}


def test_a_sweep_deletes_what_dead_workers_left_and_nothing_else(tmp_path):
    kinds = ["running", "done", "cancelled", "arriving", "abandoned"]
    ids = {kind: f"{number:032x}" for number, kind in enumerate(kinds)}
    files = {kind: JobFiles(tmp_path, id) for kind, id in ids.items()}
    for each in files.values():
        each.create()
        each.upload.touch()
    files["done"].results("csv").touch()
    (tmp_path / "job-offers").mkdir()
    for old in (files["abandoned"].upload, tmp_path / "job-offers"):
        os.utime(old, (0, 0))
    sweep(tmp_path, {ids[kind]: kind for kind in kinds[:3]})
    assert [kind for kind in kinds if files[kind].upload.exists()] == ["running", "arriving"]
    assert files["done"].results("csv").exists()
    assert (tmp_path / "job-offers").exists()
