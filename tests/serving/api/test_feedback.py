"""Reviewers' labels, through a real server."""

import csv
import io

import pytest
from scipy.stats import binomtest

from pcir import load
from pcir.data import open_data
from tests.commands import pcir
from tests.serving.calls import answer, metric, problem, serving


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


def test_a_corrected_label_replaces_the_first_and_stays_in_its_sample(client):
    [label] = labels("corrected", normal=(1, 0), sampling="random")
    answer(send(client, [label]))
    corrected = label | {"label": "Tumour", "sampling": "selected"}
    assert answer(send(client, [corrected])) == {"received": 1, "replaced": 1}
    [found] = measured(client, "corrected")
    assert (found["sampling"], found["labels"], found["sensitivity"]["value"]) == ("random", 1, 1)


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


@pytest.mark.system
def test_labels_outlive_the_server_and_calibrate_as_exported(
    toy_bundle, synthetic_manifest, tmp_path
):
    rows = [row for row in open_data(synthetic_manifest) if row.site == "synthetic-a"]
    reviewed = [
        {"path": str(row.image), "site": "łódź", "slide": row.slide, "label": row.label}
        | {"is_anomaly": False, "sampling": "random"}
        for row in rows
    ]
    state = {"PCIR_STATE": str(tmp_path / "state")}
    with serving(toy_bundle, env=state) as (_, client):
        answer(send(client, reviewed))
    with serving(toy_bundle, env=state) as (_, client):
        manifest = tmp_path / "reviewed.csv"
        manifest.write_bytes(client.get("/v1/feedback", params={"format": "csv"}).content)

    assert {(r.path, r.label) for r in open_data(manifest)} == {(r.image, r.label) for r in rows}
    pcir("calibrate", toy_bundle, manifest, "--site", "łódź", "--out", tmp_path / "model")
    assert load(tmp_path / "model").describe()["sites"]["łódź"]["slides"] == 24
