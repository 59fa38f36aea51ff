"""The worklist's queries, on real SQLite and PostgreSQL databases."""

from contextlib import closing
from datetime import date

import pytest

from pcir_serving.errors import Conflict
from pcir_serving.state.feedback import count_diagnoses, read_diagnoses
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import ListedSlide, WorklistFilter, WorklistTable

ALL = WorklistFilter()


def slide(id, score, *, day=1, revision="first", site="łódź", quality="ok"):
    return ListedSlide(
        **dict.fromkeys(["id", "slide", "folder", "path", "file"], id),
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
        slide("n", -5.0, day=3, revision="second"),
    ]:
        table.put(each, "scanner")
    return table


def ids(table, wanted=ALL, limit=99, *paging):
    return "".join(row.id for row in table.page(wanted, limit, *paging))


def test_pages_follow_the_rank_whatever_is_reviewed_meanwhile(table):
    waiting = WorklistFilter(state="unreviewed")
    assert (ids(table), ids(table, waiting, 3)) == ("nabcdef", "nab")
    table.review("b", "normal", "Żaneta", "żadnych zmian\0")
    assert ids(table, waiting, 3, "rank", "b") == "cde"
    assert ids(table, ALL, 2, "reverse", "c") == "ba"
    assert sorted(ids(table, ALL, 99, "random")) == sorted("nabcdef")
    assert table.find("b").review.note == "żadnych zmian\0"


def test_filters_and_the_backlog(table):
    assert ids(table, WorklistFilter(site="other")) == "c"
    assert ids(table, WorklistFilter(since=date(2026, 3, 2), until=date(2026, 3, 2))) == "cd"
    assert ids(table, WorklistFilter(find="żANETA 100%A")) == "a"
    assert ids(table, WorklistFilter(find="ż%")) == ids(table, WorklistFilter(owner="else")) == ""
    counts = {(each.site, each.verdict): each.slides for each in table.backlog()}
    assert counts == {
        ("łódź", "flagged"): 1,
        ("łódź", "not_flagged"): 3,
        ("łódź", "unusable"): 2,
        ("other", "not_flagged"): 1,
    }


def test_a_diagnosis_is_unbiased_in_a_finished_period_or_draw(store, table):
    def samplings(wanted=ALL):
        return {row.id: how for row, how in read_diagnoses(store, wanted)}

    for id in "abcne":
        table.review(id, "normal", "ann")
    assert samplings() == {"b": "complete", "c": "complete", "a": "selected", "n": "selected"}
    assert samplings(WorklistFilter(since=date(2026, 3, 3))) == dict.fromkeys("an", "complete")
    drawn = WorklistFilter("łódź", "first", since=date(2026, 3, 2))
    assert sorted(table.draw(drawn, 5)) == ["a", "d"]
    with pytest.raises(Conflict):
        table.draw(drawn, 5)
    assert samplings()["a"] == "selected"
    table.put(slide("late", 0.5, day=2), None)
    table.review("d", "undetermined", "ann")
    assert samplings() == {"b": "complete", "c": "complete", "a": "random", "n": "selected"}
    assert sum(count.number for count in count_diagnoses(store, ALL)) == 4


def test_only_reviewed_rows_expire_and_their_files_stay_known(table):
    table.review("a", "normal", "ann")
    assert (table.expired(1), table.expired(-10_000)) == ([], ["a"])
    assert table.known_files(["x"], add=True) == set()
    assert table.known_files(["x", "y"]) == {"x"}
