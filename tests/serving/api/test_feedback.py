"""Reviewers' labels, through a real server."""

import csv
import io

import pytest
from scipy.stats import binomtest

from pcir import load
from pcir.data import open_data
from tests.commands import pcir
from tests.serving.calls import answer, in_thread, metric, problem


def labels(site, *, normal=(0, 0), anomalous=(0, 0), **fields):
    """Each pair is how many were flagged, and how many were not."""
    verdicts = [
        (label, is_anomaly)
        for label, counts in ((False, normal), (True, anomalous))
        for is_anomaly, count in zip((True, False), counts, strict=True)
        for _ in range(count)
    ]
    return [
        {"path": f"{n}.png", "site": site, "label": label, "is_anomaly": is_anomaly, **fields}
        for n, (label, is_anomaly) in enumerate(verdicts)
    ]


def send(client, labels):
    return client.post("/v1/feedback", json={"labels": labels})


def measured(client, site):
    return answer(client.get("/v1/feedback", params={"site": site}))["sites"]


def test_a_random_sample_gives_rates_with_intervals(client):
    answer(send(client, labels("Kept ", normal=(6, 94), anomalous=(15, 5), sampling="random")))
    [found] = measured(client, "KEPT")
    rate, wilson = found["false_positive_rate"], binomtest(6, 100).proportion_ci(method="wilson")
    assert (rate["value"], rate["count"], found["promised_rate"]) == (0.06, 100, 0.05)
    assert (rate["low"], rate["high"]) == pytest.approx(tuple(wilson), abs=0.01)
    assert (found["sensitivity"]["value"], found["precision"]["value"]) == (0.75, 15 / 21)
    assert found["revision"] == answer(client.get("/v1/model"))["revision"]
    assert not found["promise_broken"]


@pytest.mark.parametrize(("sampling", "is_broken"), [("random", True), ("selected", False)])
def test_only_a_random_sample_can_break_the_promise(client, sampling, is_broken):
    answer(send(client, labels(sampling, normal=(30, 70), sampling=sampling)))
    [found] = measured(client, sampling)
    assert (found["promise_broken"], found["sensitivity"]) == (is_broken, None)
    assert ("read too high" in found["message"]) is not is_broken
    assert metric(client, "pcir_feedback_promise_broken", site=sampling) == is_broken
    assert metric(client, "pcir_feedback_labels", site=sampling) == 100


def test_one_bad_slide_among_few_does_not_break_the_promise(client):
    sample = labels("clustered", normal=(20, 100), sampling="random")
    answer(send(client, [label | {"slide": f"s{n // 20}"} for n, label in enumerate(sample)]))
    [found] = measured(client, "clustered")
    assert not found["promise_broken"]
    assert "too few" in found["message"]


def test_one_slide_alone_cannot_break_the_promise(client):
    answer(send(client, labels("alone", normal=(50, 50), sampling="random", slide="only")))
    assert not measured(client, "alone")[0]["promise_broken"]


def test_patches_without_a_slide_stand_alone_beside_those_with_one(client):
    sample = labels("mixed", normal=(40, 40), sampling="random")
    answer(send(client, [label | {"slide": "s" * (n % 8 == 0)} for n, label in enumerate(sample)]))
    [found] = measured(client, "mixed")
    assert (found["labels"], found["false_positive_rate"]["value"]) == (80, 0.5)
    assert found["promise_broken"]


def exported(client, **query):
    text = client.get("/v1/feedback", params={"format": "csv", **query}).text
    return list(csv.DictReader(io.StringIO(text)))


def test_a_correction_leaves_the_random_sample_and_a_confirmation_does_not(client):
    first, second = labels("corrected", normal=(2, 0), sampling="random")
    answer(send(client, [first, second]))
    again = [label | {"sampling": "selected"} for label in (first | {"label": "Tumour"}, second)]
    assert answer(send(client, again))["replaced"] == 2
    rows = exported(client, site="corrected")
    assert [(row["label"], row["sampling"]) for row in rows] == [("1", "selected"), ("0", "random")]
    assert exported(client, site="corrected", sampling="random") == rows[1:]


def test_a_correction_under_a_later_revision_leaves_it_too(client):
    [label] = labels("later", normal=(1, 0), sampling="random", revision="a" * 12)
    answer(send(client, [label]))
    answer(send(client, [label | {"label": True, "sampling": "selected", "revision": "b" * 12}]))
    assert exported(client, site="later", sampling="random") == []


def test_a_label_is_withdrawn_by_its_id(client):
    first, second = answer(send(client, labels("withdrawn", normal=(1, 1))))["ids"]
    assert client.delete(f"/v1/feedback/{first}").status_code == 204
    problem(client.delete(f"/v1/feedback/{first}"), 404, "not_found")
    left = answer(client.get("/v1/feedback/labels", params={"site": "withdrawn"}))
    assert [label["id"] for label in left] == [second]


def test_files_of_one_name_stay_apart_and_have_the_models_scale(client):
    [label] = labels("namesakes", normal=(1, 0))
    answer(send(client, [label | {"image_id": "x"}, label | {"image_id": "y", "mpp": 0.5}]))
    assert [(row["path"], row["mpp"]) for row in exported(client, site="namesakes")] == [
        ("namesakes/x/0.png", "1.0"),
        ("namesakes/y/0.png", "0.5"),
    ]


def test_a_label_needs_its_revision_once_a_second_has_been_served(toy_bundle, tmp_path):
    with in_thread(toy_bundle, state=str(tmp_path)) as (_, client):
        first = answer(client.get("/v1/model"))["revision"]
    with in_thread(toy_bundle, state=str(tmp_path), false_alarm_rate=0.2) as (_, client):
        refused = send(client, labels("a", normal=(1, 0)))
        assert "`revision`" in problem(refused, 422, "invalid_parameter")
        answer(send(client, labels("a", normal=(1, 0), revision=first)))
        [found] = measured(client, "a")
    assert (found["revision"], found["promised_rate"]) == (first, 0.05)


def test_sites_beyond_the_bundles_are_limited(toy_bundle):
    with in_thread(toy_bundle, max_sites=1) as (_, client):
        for site in ("one", "synthetic-a", "one"):
            answer(send(client, labels(site, normal=(1, 0))))
        problem(send(client, labels("two", normal=(1, 0))), 422, "invalid_parameter")


def test_a_keyless_server_cannot_reach_a_keyed_servers_state(toy_bundle, tmp_path):
    [label], state = labels("a", normal=(1, 0), patient="Jane Roe"), str(tmp_path)
    with (
        in_thread(toy_bundle, state=state) as (_, earlier),
        in_thread(toy_bundle, state=state, api_keys="k") as (_, keyed),
    ):
        keyed.headers["Authorization"] = "Bearer k"
        answer(send(keyed, [label]))
        assert "keyed" in problem(earlier.get("/v1/feedback?format=csv"), 503, "state_unavailable")
        with in_thread(toy_bundle, state=state) as (_, later):
            assert exported(later) == []
            answer(send(later, [label | {"label": True}]))
        assert [row["label"] for row in exported(keyed)] == ["0"]


@pytest.mark.parametrize("bad", [{"label": "maybe"}, {"label": ""}, {"path": ""}, {"labl": 1}])
def test_one_bad_label_stores_none(client, bad):
    good, other = labels("refused", normal=(1, 1))
    assert next(iter(bad)) in problem(send(client, [good, other | bad]), 422, "invalid_parameter")
    assert measured(client, "refused") == []


def test_a_spreadsheet_would_run_no_name(client, tmp_path):
    answer(send(client, labels("formulas", normal=(1, 0), slide="=1+1")))
    text = client.get("/v1/feedback", params={"site": "formulas", "format": "csv"}).text
    assert [row["slide"] for row in csv.DictReader(io.StringIO(text))] == ["'=1+1"]
    (tmp_path / "0.png").touch()
    (tmp_path / "reviewed.csv").write_text(text)
    assert [row.slide for row in open_data(tmp_path / "reviewed.csv")] == ["=1+1"]


def test_labels_outlive_the_server_and_calibrate_as_exported(
    toy_bundle, synthetic_manifest, tmp_path
):
    rows = [row for row in open_data(synthetic_manifest) if row.site == "synthetic-a"]
    reviewed = [
        {"path": str(row.image), "site": "łódź", "slide": row.slide, "label": row.label}
        | {"is_anomaly": False, "sampling": "random"}
        for row in rows
    ]
    state = str(tmp_path / "state")
    with in_thread(toy_bundle, state=state) as (_, client):
        answer(send(client, reviewed))
    with in_thread(toy_bundle, state=state) as (_, client):
        manifest = tmp_path / "reviewed.csv"
        manifest.write_bytes(client.get("/v1/feedback", params={"format": "csv"}).content)

    assert {(r.path, r.label) for r in open_data(manifest)} == {(r.image, r.label) for r in rows}
    pcir("calibrate", toy_bundle, manifest, "--site", "łódź", "--out", tmp_path / "model")
    assert load(tmp_path / "model").describe()["sites"]["łódź"]["slides"] == 24
