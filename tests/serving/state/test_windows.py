"""The stored windows, on a real SQLite file."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import pcir
from pcir.data import Row
from pcir.drift import DriftReport, RunningSum
from pcir_serving.monitoring import drift
from pcir_serving.settings import Settings
from pcir_serving.state import history
from pcir_serving.state.store import FILE, Store
from pcir_serving.state.windows import EXPIRY_SECONDS, IDLE_SECONDS, SITE_LIMIT, Arrival, Windows


@pytest.fixture
def open_windows(scorer, tmp_path):
    """Each call stands for another worker."""
    stores = []

    def open_windows(scorer=scorer, **settings):
        stores.append(Store(str(tmp_path)))
        return Windows(stores[-1], scorer, Settings(**settings))

    yield open_windows
    for store in stores:
        store.close()


@pytest.fixture
def observation(scorer, normals):
    return scorer.assess([scorer.prepare(Row("", normals[0]))])[0].observation


@pytest.fixture
def one(observation):
    return [Arrival(time.time(), "patient-17", [observation])]


def execute(folder, statement):
    with closing(sqlite3.connect(folder / FILE)) as database, database:
        database.execute(statement)


def patches(windows):
    return {report.site: report.patches for report in windows.reports()}


def test_concurrent_writers_lose_nothing(open_windows, one):
    workers = [open_windows() for _ in range(3)]
    workers[0].reports()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda worker: [worker.add({"a": one}) for _ in range(10)], workers))
    assert patches(workers[0]) == {"a": 30}


def test_another_threshold_has_windows_of_its_own(open_windows, toy_bundle, one):
    first, second = open_windows(), open_windows(pcir.load(toy_bundle, false_alarm_rate=0.1))
    first.add({"a": one * 2})
    second.add({"a": one, "b": one})
    assert (patches(first), patches(second)) == ({"a": 2}, {"a": 1, "b": 1})


def test_emptying_also_drops_what_other_workers_still_held(open_windows, one):
    first, second = open_windows(), open_windows()
    first.add({"a": one})
    first.empty("a", one[0].time + 1)
    second.add({"a": [one[0], one[0]._replace(time=one[0].time + 2)]})
    assert patches(first) == {"a": 1}


def test_slide_ids_are_not_stored(open_windows, one, tmp_path):
    open_windows().add({"a-site": one})
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"a-site" in stored
    assert b"patient-17" not in stored


def test_a_damaged_window_spoils_no_other_and_can_be_emptied(open_windows, one, tmp_path):
    windows = open_windows()
    windows.add({"a": one, "b": one})
    execute(tmp_path, "UPDATE pcir_drift_windows SET sums = x'00' WHERE site = 'a'")
    for reports in (windows.add({"a": one, "b": one}), windows.reports()):
        assert [report.state for report in reports] == ["unavailable", "warming_up"]
    windows.empty("a", 0)
    windows.add({"a": one})
    assert patches(windows) == {"a": 1, "b": 2}


def test_the_buffer_is_bounded_while_the_store_is_down(open_windows, observation, tmp_path):
    windows = open_windows()
    windows.reports()

    async def outage():
        tracker = drift.DriftTracker(windows)
        execute(tmp_path, "ALTER TABLE pcir_drift_windows RENAME TO elsewhere")
        for _ in range(20):
            assert (await tracker.record("a", "s", [observation] * 1024)).state == "unavailable"
        execute(tmp_path, "ALTER TABLE elsewhere RENAME TO pcir_drift_windows")
        await tracker.close()

    asyncio.run(outage())
    assert patches(windows) == {"a": 8192}


def test_the_history_keeps_a_point_a_minute_and_only_so_many(open_windows, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_POINTS", 3)
    with closing(Store(str(tmp_path))) as store, store.transaction(write=True) as connection:
        for second in range(0, 300, 20):
            history.note(connection, DriftReport(site="a", state="stable"), second, "r")
    points = open_windows().points("a")
    assert [point.time.timestamp() for point in points] == [160, 220, 280]


def test_ids_are_hashed_under_a_key_that_workers_share(open_windows, scorer, one, tmp_path):
    def stored_hash(windows):
        windows.add({"a": one})
        return windows.slides("a", "patient-17", None, 1)[0].hash

    with closing(Store(str(tmp_path / "another"))) as store:
        elsewhere = stored_hash(Windows(store, scorer, Settings()))
    ours = stored_hash(open_windows())
    assert stored_hash(open_windows()) == ours
    assert len({ours, elsewhere, stored_hash(open_windows(slide_key="our own"))}) == 3


def test_an_operator_may_keep_the_ids(open_windows, one):
    windows = open_windows(keep_slide_ids=True)
    windows.add({"a": one})
    windows.empty("a", 0)
    assert [slide.slide for slide in windows.slides("a", None, None, 10)] == ["patient-17"]


def test_a_whole_slide_arrives_as_its_sum(open_windows, observation):
    whole = Arrival(time.time(), "s", RunningSum.of([observation] * 50))
    (report,) = open_windows().add({"a": [whole, whole]})
    assert (report.slides, report.patches) == (2, 100)


def age(folder, seconds):
    execute(folder, f"UPDATE pcir_drift_windows SET updated_at = updated_at - {seconds}")


def test_the_bundles_sites_always_have_room_and_idle_ones_make_way(open_windows, one, tmp_path):
    windows = open_windows(max_sites=2)
    reports = windows.add(dict.fromkeys(["junk-1", "junk-2", "new", "synthetic-a"], one))
    assert [report.site for report in reports if report.message == SITE_LIMIT] == ["new"]
    age(tmp_path, IDLE_SECONDS + 1)
    windows.add(dict.fromkeys(["junk-2", "new"], one))
    assert patches(windows) == {"junk-2": 2, "new": 1, "synthetic-a": 1}
    assert windows.points("junk-1") is None


def test_idle_windows_expire_but_for_the_bundles_own(open_windows, toy_bundle, one, tmp_path):
    older = open_windows(pcir.load(toy_bundle, false_alarm_rate=0.1))
    for windows in (older, open_windows()):
        windows.add(dict.fromkeys(["junk", "synthetic-a"], one))
    age(tmp_path, EXPIRY_SECONDS + 1)
    restarted = open_windows()
    restarted.add({"new": one})
    assert (patches(older), patches(restarted)) == ({}, {"new": 1, "synthetic-a": 1})


def test_the_history_marks_a_new_model_once_though_two_take_turns(
    open_windows, toy_bundle, one, monkeypatch
):
    monkeypatch.setattr(history, "_POINT_SECONDS", 1e12)
    first, second = open_windows(), open_windows(pcir.load(toy_bundle, false_alarm_rate=0.1))
    for windows in (first, second, first, second, second):
        windows.add({"a": one})
    before, after = second.points("a")
    assert (before.event, after.event) == (None, "model_changed")
    assert before.revision != after.revision
