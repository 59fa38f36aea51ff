"""Files that each release wrote still open, and still give the results that they gave."""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import pcir
from tests.release.compatibility import assert_fields_kept, assert_table_kept, assert_values_kept
from tests.release.inputs import SITE, TRAINED, patch, png, read_table, zip_of_patches
from tests.release.programs import eventually, finished_job, run, serving

# INT8 kernels round differently from one CPU to another.
TOY_BUNDLES = pytest.mark.parametrize(("name", "rel"), [("toy-fp32", 1e-3), ("toy-int8", 1e-2)])
SINCE_0_2 = pytest.mark.parametrize("release", ["0.2.0"])


def read_json(path):
    return json.loads(path.read_bytes())


def read_expected(stored, name):
    """Read a release's answers, with the two changes to drift that the changelog lists."""

    def corrected(record):
        if is_format_1 and isinstance(record.get("acquisition"), dict):
            del record["acquisition"], record["features"]["threshold"]
        if record.get("site_in_drift") and record["quality"] == "ok":
            record["quality"] = "warning"
        return record

    is_format_1 = read_json(stored / "toy-fp32/bundle.json")["format_version"] == 1
    text = (stored / "expected" / name).read_bytes()
    return json.loads(text, object_hook=corrected)


@TOY_BUNDLES
def test_a_bundle_gives_the_same_scores_and_p_values(stored, monkeypatch, name, rel):
    monkeypatch.chdir(stored / "patches")
    scorer, expected = pcir.load(stored / name), read_json(stored / f"expected/{name}.json")
    assert_values_kept(expected["describe"], scorer.describe())
    for site, released in expected["results"].items():
        results = scorer.score([result["name"] for result in released], site, heatmap=site == SITE)
        assert_values_kept(released, [asdict(result) for result in results], rel=rel)


@TOY_BUNDLES
def test_a_bundle_gives_the_same_drift_figures(stored, labelled, name, rel):
    run("score", stored / name, labelled, "--out", stored / "scores.csv")
    sites = read_json(stored / "scores.csv.provenance.json")["sites"]
    assert_values_kept(read_expected(stored, f"{name}.json")["sites"], sites, rel=rel)


def test_a_trained_bundle_gives_the_same_scores(stored, release):
    patches = [patch(100), patch(101), patch(100, anomalous=True)]
    results = pcir.load(stored / TRAINED[release], force=True).score(patches, SITE, heatmap=True)
    assert_values_kept(
        read_json(stored / f"expected/{TRAINED[release]}.json"), list(map(asdict, results))
    )


def test_adding_a_site_to_a_bundle_keeps_its_model_and_its_other_sites(stored, labelled):
    bundle, data = stored / "toy-fp32", labelled.parent / "labelled/synthetic-b"
    run("calibrate", bundle, data, "--layout", "slide/label", "--site", "new", "--out", bundle)
    released, today = read_json(stored / "expected/toy-fp32.json"), pcir.load(bundle)
    assert today.describe()["sites"]["new"]["patches"] == 32
    for key in ("model", "sites"):
        assert_values_kept(released["describe"][key], today.describe()[key])


def test_a_half_done_batch_ends_in_the_same_table(stored):
    work, out = stored / "batch-work", stored / "scores.csv"
    run("score", stored / "toy-fp32", stored / "batch.csv", "--out", out, "--work", work)
    assert_table_kept(read_table(stored / "expected/batch.csv"), read_table(out))
    # As documented, rows are scored again when pcir or a library has another version.
    assert read_json(stored / "scores.csv.provenance.json")["resumed"] == 0
    assert not list(work.glob("*.pcir-part"))


def test_a_tiles_folder_can_be_added_to_and_scored(stored):
    tiles, slides = stored / "tiles", sorted(stored.glob("slides/*.tiff"))
    before = read_table(tiles / "manifest.csv")
    run("tile", *slides, "--out", tiles, "--mpp", 1, "--tile-size", 48, "--site", SITE)
    after = read_table(tiles / "manifest.csv")
    assert_values_kept(before, after[: len(before)])
    assert [row["slide"].partition("-")[0] for row in after[len(before) :]] == ["second"] * 2
    run("score", stored / "toy-fp32", tiles, "--out", stored / "scores.csv")
    assert [row["status"] for row in read_table(stored / "scores.csv")] == ["ok"] * 4


def test_slide_results_are_replaced_by_ones_with_the_same_fields(stored):
    (folder,) = stored.glob("slide-results/first-*")
    released = Path(shutil.copytree(folder, stored / "released"))
    for name in ("tiles.csv", "tiles.geojson", "heatmap.png"):
        (folder / name).write_bytes(b"")
    slide = stored / "slides/first.tiff"
    run("slide", stored / "toy-fp32", slide, "--out", folder.parent, "--site", SITE)
    assert_table_kept(read_table(released / "tiles.csv"), read_table(folder / "tiles.csv"))
    for name in ("summary.json", "tiles.geojson"):
        assert_fields_kept(read_json(released / name), read_json(folder / name))
    assert (folder / "heatmap.png").read_bytes().startswith(b"\x89PNG")


def test_provenance_and_evaluation_keep_their_fields(stored, labelled):
    bundle = stored / "toy-fp32"
    run("score", bundle, labelled, "--out", stored / "scores.csv")
    record = read_json(stored / "scores.csv.provenance.json")
    assert_fields_kept(read_json(stored / "expected/provenance.json"), record)
    evaluation = json.loads(run("evaluate", bundle, labelled, "--json").stdout)
    assert_fields_kept(read_json(stored / "expected/evaluation.json"), evaluation)


def test_a_server_carries_on_from_a_state_store_and_an_audit_log(stored):
    expected, audit = read_expected(stored, "server.json"), stored / "expected/audit.jsonl"
    options = ["--state", stored / "state", "--audit-log", audit]
    earlier = audit.read_text().splitlines()
    with serving(stored / "log", stored / "toy-fp32", *options) as http:
        assert_values_kept(expected["drift"], http.get(f"/v1/drift/{SITE}").json())
        points = read_json(stored / "expected/server.json")["history"]["points"]
        history = http.get(f"/v1/drift/{SITE}/history").json()
        assert_values_kept(points, history["points"][: len(points)])

        jobs = [expected[name] for name in ("job", "slide_job") if name in expected]
        assert_values_kept(jobs, http.get("/v1/jobs").json()["jobs"])
        results = f"/v1/jobs/{expected['job']['id']}/results"
        assert http.get(results).content == (stored / "expected/job.csv").read_bytes()
        assert http.get(results, params={"format": "parquet"}).content.startswith(b"PAR1")

        # A ninth slide takes the place of the stored window's first.
        form = [("images", (f"{n}.png", png(patch(n, anomalous=True)))) for n in range(32, 37)]
        query = {"site": SITE, "slide": "slide-8", "heatmap": True}
        answer = http.post("/v1/score", params=query, files=form).json()
        assert_fields_kept(expected["score"], answer)
        eventually(lambda: http.get(f"/v1/drift/{SITE}").json()["patches"] != 32)
        report = http.get(f"/v1/drift/{SITE}").json()
        assert (report["slides"], report["patches"]) == (8, 33)
        assert_values_kept(expected.get("drift_after_another_slide", {}), report)

        job = http.post("/v1/jobs", params={"site": SITE}, content=zip_of_patches(3)).json()
        assert_fields_kept(expected["job"], finished_job(http, job))

    lines = audit.read_text().splitlines()
    assert lines[: len(earlier)] == earlier
    before, new = (list(map(json.loads, part)) for part in (earlier, lines[len(earlier) :]))
    assert len(new) == 5 + 3
    assert_fields_kept(next(line for line in before if not line.get("job")), new[0])
    assert_fields_kept(next(line for line in before[::-1] if line.get("job")), new[-1])


@SINCE_0_2
def test_a_comparison_keeps_its_fields(stored, labelled):
    said = run("compare", stored / "toy-fp32", stored / "toy-int8", labelled, "--json")
    assert_fields_kept(read_json(stored / "expected/comparison.json"), json.loads(said.stdout))


@SINCE_0_2
def test_a_worklist_keeps_its_rows_when_another_slide_is_added(stored):
    out = stored / "slide-results"
    (before,) = read_table(out / "worklist.csv")
    run("slide", stored / "toy-fp32", stored / "slides/second.tiff", "--out", out, "--site", SITE)
    rows = {row["slide"].partition("-")[0]: row for row in read_table(out / "worklist.csv")}
    assert rows.keys() == {"first", "second"}
    assert_values_kept(without(before, "p_value"), rows["first"])


@SINCE_0_2
def test_a_state_store_keeps_its_slides_and_labels(stored):
    expected = read_json(stored / "expected/server.json")
    with serving(stored / "log", stored / "toy-fp32", "--state", stored / "state") as http:
        found = http.get("/v1/slides", params={"site": SITE, "slide": "slide-3"}).json()
        assert_values_kept(expected["slides"], found)
        assert_labels_kept(expected, http)

        slides = f"/v1/jobs/{expected['slide_job']['id']}/slides"
        rows = [without(row, "p_value") for row in expected["job_slides"]["slides"]]
        assert_values_kept(rows, http.get(slides).json()["slides"])
        assert http.get(f"{slides}/0").json()["slide_score"] == rows[0]["slide_score"]
        assert http.get(f"{slides}/0/files/tiles.geojson").json()["features"]
        worklist = http.get("/v1/worklist").json()["slides"]
        assert [(row["slide"], row["patient"]) for row in worklist] == [
            ("S-1", "P-1"),
            ("S-2", "P-2"),
        ]


@SINCE_0_2
def test_a_keyed_servers_jobs_and_labels_stay_its_own(stored):
    expected, key = read_json(stored / "expected/keyed-server.json"), "a" * 64
    with serving(
        *(stored / "log", stored / "toy-fp32", "--state", stored / "keyed-state"),
        environment={"PCIR_API_KEYS": key},
        headers={"Authorization": f"Bearer {key}"},
    ) as http:
        assert_values_kept([expected["job"]], http.get("/v1/jobs").json()["jobs"])
        assert_labels_kept(expected, http)


def assert_labels_kept(expected, http):
    def counts(answer):
        return [(entry["sampling"], entry["labels"]) for entry in answer["sites"]]

    answer = http.get("/v1/feedback").json()
    assert counts(answer) == counts(expected["feedback"])
    assert_values_kept(
        expected["feedback"]["sites"][0]["sensitivity"]["value"],
        answer["sites"][0]["sensitivity"]["value"],
    )
    exported = http.get("/v1/feedback?format=csv").text
    before, now = (
        list(csv.DictReader(t.splitlines())) for t in (expected["feedback_csv"], exported)
    )
    assert_values_kept(before, now)


def without(row, field):
    """0.2.0 gave these slides a p-value from made-up slides, which no later release repeats."""
    return {name: value for name, value in row.items() if name != field}
