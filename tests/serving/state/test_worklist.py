"""The worklist's queries, on real SQLite and PostgreSQL databases."""

from contextlib import closing
from dataclasses import replace
from datetime import date

import pytest

from pcir_serving.errors import Conflict
from pcir_serving.state.feedback import count_diagnoses, read_diagnoses
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import ListedSlide, PageQuery, Selection, WorklistTable

ALL = Selection()


def slide(id, score, *, day=1, revision="first", site="łódź", quality="ok"):
    return ListedSlide(
        **dict.fromkeys(["slide", "folder", "path", "file"], id),
        id=id * 32,
        **{"site": site, "model": "", "revision": revision, "job": "job", "is_upload": False},
        **{"quality": quality, "slide_score": score, "is_anomaly": score and score > 5},
        patient=f"Żaneta 100%{id}",
        scored_at=f"2026-03-{day:02}T23:59:59+00:00",
    )


@pytest.fixture
def store(state):
    with closing(Store(state)) as store:
        yield store


@pytest.fixture
def table(store):
    table = WorklistTable(store)
    for each in [
        slide("f", None, quality="failed"),
        slide("e", None, quality="unusable"),
        slide("d", -1.0, day=2),
        slide("c", 2.0, day=2, site="other"),
        slide("b", 2.0),
        slide("a", 9.0, day=3),
        slide("0", -5.0, day=3, revision="second"),
    ]:
        table.put(each, "scanner")
    return table


def ids(table, owner=None, **query):
    return "".join(row.slide for row in table.page(PageQuery(**query), owner).slides)


def test_pages_follow_the_rank_whatever_is_reviewed_meanwhile(table):
    assert (ids(table), ids(table, state="unreviewed", limit=3)) == ("0abcdef", "0ab")
    assert [table.page(PageQuery(limit=limit)).next for limit in (3, 7)] == ["b" * 32, None]
    table.review("b" * 32, "normal", "Żaneta", "żadnych zmian\0")
    assert ids(table, state="unreviewed", limit=3, after="b" * 32) == "cde"
    assert ids(table, order="reverse", limit=2, after="c" * 32) == "ba"
    assert sorted(ids(table, order="random")) == sorted("0abcdef")
    assert table.find("b" * 32).review.note == "żadnych zmian\0"


def test_filters_and_the_backlog(table):
    assert ids(table, site="Other") == "c"
    assert ids(table, since="2026-03-02", until="2026-03-02") == "cd"
    assert ids(table, find="żANETA 100%A") == "a"
    assert ids(table, find="ż%") == ids(table, "another key") == ""
    counts = {(each.site, each.verdict): each.slides for each in table.backlog()}
    assert counts == {
        ("łódź", "flagged"): 1,
        ("łódź", "not_flagged"): 3,
        ("łódź", "unusable"): 2,
        ("other", "not_flagged"): 1,
    }


def test_a_diagnosis_is_unbiased_in_a_finished_period_or_draw(store, table):
    def samplings(wanted=ALL):
        return {row.slide: how for row, how in read_diagnoses(store, wanted)}

    for id in "abc0e":
        table.review(id * 32, "normal", "ann")
    assert samplings() == {"b": "complete", "c": "complete", "a": "selected", "0": "selected"}
    assert samplings(Selection(since=date(2026, 3, 3))) == dict.fromkeys("a0", "complete")
    drawn = Selection(site="łódź", since=date(2026, 3, 2))
    assert sorted(table.draw(drawn, 5)) == ["0" * 32, "a" * 32, "d" * 32]
    with pytest.raises(Conflict):
        table.draw(drawn, 5)
    assert samplings()["a"] == "selected"
    table.put(slide("1", 0.5, day=2), None)
    table.review("d" * 32, "undetermined", "ann")
    assert samplings() == {"b": "complete", "c": "complete", "a": "random", "0": "random"}
    assert sum(count.number for count in count_diagnoses(store, ALL)) == 4


def test_only_reviewed_rows_expire_and_their_files_stay_known(table):
    table.review("a" * 32, "normal", "ann")
    assert (table.expired(1), table.expired(-10_000)) == ([], ["a" * 32])
    assert table.known_files(["x"], add=True) == set()
    assert table.known_files(["x", "y"]) == {"x"}


def test_a_slide_that_two_keys_sent_is_neither_ones_and_keeps_every_patient_id(table):
    table.put(replace(slide("a", 9.0), patient="Łucja"), "another")
    table.put(replace(slide("a", 9.0), patient=None), "another")
    assert table.find("a" * 32, "scanner") is table.find("a" * 32, "another") is None
    row = table.find("a" * 32)
    assert (row.patient, row.earlier_patients) == ("Łucja", ["Żaneta 100%a"])
    assert ids(table, find="100%a") == ids(table, find="łucja") == "a"
    table.put(slide("b", 2.0), "scanner")
    assert ids(table, "scanner") == "0bcdef"


def test_a_day_or_a_draw_that_has_lost_a_slide_is_no_fair_sample(store, table):
    table.put(slide("1", 7.0, day=2), None)
    table.draw(Selection(since=date(2026, 3, 2), until=date(2026, 3, 2), site="łódź"), 2)
    for id in "01abcd":
        table.review(id * 32, "normal", "ann")
    table.delete(["1" * 32, "f" * 32])  # A slide without a score is in no sample.
    samplings = {row.slide: how for row, how in read_diagnoses(store, ALL)}
    assert samplings == dict.fromkeys("0abc", "complete") | {"d": "selected"}
    assert "d" not in ids(table, order="random")
    assert "d" * 32 not in table.draw(ALL, 10)
