"""Files that release 0.1.0 wrote still open, and still give the results that they gave."""

import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import pcir
from tests.release.compatibility import assert_fields_kept, assert_table_kept, assert_values_kept
from tests.release.inputs import SITE, patch, png, read_table, stored_json, zip_of_patches
from tests.release.programs import eventually, finished_job, run, serving

# INT8 kernels round differently from one CPU to another.
TOY_BUNDLES = pytest.mark.parametrize(("name", "rel"), [("toy-fp32", 1e-3), ("toy-int8", 1e-2)])


def read_json(path):
    return json.loads(path.read_bytes())


@TOY_BUNDLES
def test_a_bundle_gives_the_same_scores_and_p_values(stored, monkeypatch, name, rel):
    monkeypatch.chdir(stored / "patches")
    scorer, expected = pcir.load(stored / name), stored_json(f"expected/{name}.json")
    assert_values_kept(expected["describe"], scorer.describe())
    for site, released in expected["results"].items():
        results = scorer.score([result["name"] for result in released], site, heatmap=site == SITE)
        assert_values_kept(released, [asdict(result) for result in results], rel=rel)


@TOY_BUNDLES
def test_a_bundle_gives_the_same_drift_figures(stored, labelled, name, rel):
    run("score", stored / name, labelled, "--out", stored / "scores.csv")
    sites = read_json(stored / "scores.csv.provenance.json")["sites"]
    assert_values_kept(stored_json(f"expected/{name}.json")["sites"], sites, rel=rel)


def test_a_trained_bundle_gives_the_same_scores(stored):
    patches = [patch(100), patch(101), patch(100, anomalous=True)]
    results = pcir.load(stored / "region-knn").score(patches, SITE, heatmap=True)
    assert_values_kept(stored_json("expected/region-knn.json"), list(map(asdict, results)))


def test_adding_a_site_to_a_bundle_keeps_its_model_and_its_other_sites(stored, labelled):
    bundle, data = stored / "toy-fp32", labelled.parent / "labelled/synthetic-b"
    run("calibrate", bundle, data, "--layout", "slide/label", "--site", "new", "--out", bundle)
    released, today = stored_json("expected/toy-fp32.json"), pcir.load(bundle)
    assert today.describe()["sites"]["new"]["patches"] == 32
    for key in ("model", "sites"):
        assert_values_kept(released["describe"][key], today.describe()[key])


def test_a_half_done_batch_resumes_to_the_same_table(stored):
    work, out = stored / "batch-work", stored / "scores.csv"
    recipe = read_json(work / "pcir-recipe.json")
    rename_chunk_for_the_copied_images(work, stored / "batch.csv")
    run("score", stored / "toy-fp32", stored / "batch.csv", "--out", out, "--work", work)
    assert_table_kept(read_table(stored / "expected/batch.csv"), read_table(out))
    record = read_json(stored / "scores.csv.provenance.json")
    # As documented, rows are scored again when pcir or a library has another version.
    same_versions = recipe["versions"].items() <= record["versions"].items()
    assert record["resumed"] == (256 if same_versions else 0)


def rename_chunk_for_the_copied_images(work, manifest):
    """The release named a chunk by its images' sizes and times, and no copy keeps the times."""
    rows = read_table(manifest)[:256]
    files = [(manifest.parent / row["path"]).stat() for row in rows]
    fingerprints = [f"{file.st_size} {file.st_mtime_ns} {file.st_ctime_ns}" for file in files]
    facts = json.dumps([[list(row.values()) for row in rows], fingerprints])
    (saved,) = work.glob("*.pcir-part")
    number, digest, _ = saved.name.split("-", 2)
    assert number == "0000000"
    renamed = saved.name.replace(digest, hashlib.sha256(facts.encode()).hexdigest()[:32])
    saved.rename(work / renamed)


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
    (folder,) = (stored / "slide-results").iterdir()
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
    assert_fields_kept(stored_json("expected/provenance.json"), record)
    evaluation = json.loads(run("evaluate", bundle, labelled, "--json").stdout)
    assert_fields_kept(stored_json("expected/evaluation.json"), evaluation)


def test_a_server_carries_on_from_a_state_store_and_an_audit_log(stored):
    expected, audit = stored_json("expected/server.json"), stored / "expected/audit.jsonl"
    options = ["--state", stored / "state", "--audit-log", audit]
    with serving(stored / "log", stored / "toy-fp32", *options) as http:
        assert_values_kept(expected["drift"], http.get(f"/v1/drift/{SITE}").json())
        points = expected["history"]["points"]
        history = http.get(f"/v1/drift/{SITE}/history").json()
        assert_values_kept(points, history["points"][: len(points)])

        assert_values_kept([expected["job"]], http.get("/v1/jobs").json()["jobs"])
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
        assert_values_kept(expected["drift_after_another_slide"], report)

        job = http.post("/v1/jobs", params={"site": SITE}, content=zip_of_patches(3)).json()
        assert_fields_kept(expected["job"], finished_job(http, job))

    of_request, of_job, *new = map(json.loads, audit.read_text().splitlines())
    assert len(new) == 5 + 3
    assert_fields_kept(of_request, new[0])
    assert_fields_kept(of_job, new[-1])
