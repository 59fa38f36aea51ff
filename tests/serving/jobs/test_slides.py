"""Jobs of slides, through a real server."""

import csv
import io
import json
import os

import numpy as np
import pytest
from PIL import Image

from pcir.slides import score_slides
from pcir.slides.readers import Slide
from pcir_serving.jobs.slides import open_slides
from tests.models.slides.pyramids import tissue, write_dicom, write_pyramid
from tests.serving.calls import (
    answer,
    drift,
    encode,
    ended,
    eventually,
    in_thread,
    job,
    post,
    problem,
    rows_of,
    serving,
    submit,
    zipped,
)

SITE = "synthetic-a"
LESION = tissue(4, 6, anomalous=((1, 1), (1, 2), (2, 1), (2, 2)))
BOX = {"x": 96, "y": 48, "width": 96, "height": 48, "size": 96}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("slides") / "root"
    write_pyramid(root / "cases/lesion.tiff", (400, 300), {(96, 48): LESION})
    write_pyramid(root / "cases/plain.tiff", (400, 300), {(96, 48): tissue(4, 6, seed=1)})
    (root / "cases/torn.svs").write_bytes(b"II*\0")
    return root


@pytest.fixture(scope="module")
def lab(toy_bundle, root):
    with in_thread(toy_bundle, state=str(root.parent / "state"), job_roots=(root,)) as (_, client):
        yield client


def pictures(state, id):
    names = (name for *_, files in os.walk(state / "jobs" / f"job-{id}") for name in files)
    return sorted(name for name in names if name.endswith((".png", ".tiff", ".dcm")))


def undated(rows):
    return [row | {"scored_at": None} for row in rows]


def forty_slides(root):
    rows = "".join(f"a.tiff,s{number}\n" for number in range(40))
    slide = (root / "cases/lesion.tiff").read_bytes()
    return zipped({"a.tiff": slide, "manifest.csv": f"path,slide\n{rows}"})


def test_a_folder_gives_the_worklist_of_pcir_slide(lab, scorer, root, tmp_path):
    found = ended(lab, id := submit(lab, path="cases", site=SITE))
    assert (found["kind"], found["total"], found["pixels_kept_until"]) == ("slides", 3, None)
    assert found["summary"]["quality"]["failed"] == 1
    expected = score_slides(scorer, root / "cases", tmp_path, site=SITE).entries
    with (tmp_path / "worklist.csv").open() as table:
        assert undated(rows_of(lab, id)) == undated(csv.DictReader(table))
    listed = answer(lab.get(f"/v1/jobs/{id}/slides"))["slides"]
    assert undated(listed) == undated({"index": at, **vars(e)} for at, e in enumerate(expected))
    assert listed[0]["path"].endswith("lesion.tiff")

    assert answer(lab.get(f"/v1/jobs/{id}/slides/0"))["has_pixels"]
    regions = lab.get(f"/v1/jobs/{id}/slides/0/files/regions.geojson").content
    assert regions == (tmp_path / expected[0].folder / "regions.geojson").read_bytes()
    region = Image.open(io.BytesIO(lab.get(f"/v1/jobs/{id}/slides/0/region", params=BOX).content))
    assert np.abs(np.asarray(region, float) - LESION[:48, :96]).mean() < 6
    outside = lab.get(f"/v1/jobs/{id}/slides/0/region", params=BOX | {"width": 10**9})
    problem(outside, 422, "invalid_parameter")
    problem(lab.get(f"/v1/jobs/{id}/slides/2/region", params=BOX), 404, "not_found")
    problem(lab.get(f"/v1/jobs/{id}/slides/3"), 404, "not_found")


def test_an_uploaded_slide_feeds_drift_and_leaves_no_pixels(lab, root):
    upload = (root / "cases/lesion.tiff").read_bytes()
    found = ended(lab, id := submit(lab, upload, name="C:\\scans\\Case 7.tiff", site="leiden"))
    assert found["pixels_kept_until"] == found["ended"]
    [row] = rows_of(lab, id)
    assert (row["path"], row["tiles"]) == ("Case 7.tiff", "24")
    assert (drift(lab, "leiden")["slides"], drift(lab, "leiden")["patches"]) == (1, 24)

    slide = answer(lab.get(f"/v1/jobs/{id}/slides/0"))
    assert not slide["has_pixels"]
    assert "--keep-pixels-hours" in slide["pixels_message"]
    assert str(root.parent) not in json.dumps([slide, found, row])
    problem(lab.get(f"/v1/jobs/{id}/slides/0/region", params=BOX), 404, "not_found")
    problem(lab.get(f"/v1/jobs/{id}/slides/0/files/heatmap.png"), 404, "not_found")
    assert lab.get(f"/v1/jobs/{id}/slides/0/files/overlay.png").status_code == 200
    eventually(lambda: pictures(root.parent / "state", id) == ["overlay.png"])


def test_an_archive_may_hold_a_slide_manifest_and_a_dicom_series(lab, root, tmp_path):
    series = write_dicom(tmp_path / "series", (400, 300), {(96, 48): LESION})
    files = {f"series/{file.name}": file.read_bytes() for file in series.iterdir()}
    files["plain.tiff"] = (root / "cases/plain.tiff").read_bytes()
    files["manifest.csv"] = f"path,slide,site\nseries,B-1,{SITE}\nplain.tiff,B-2,{SITE}\n"
    rows = rows_of(lab, submit(lab, zipped(files)))
    assert {row["slide"]: row["tiles"] for row in rows} == {"B-1": "24", "B-2": "24"}


def test_a_region_is_a_slide_given_its_resolution(lab):
    region = encode(np.pad(LESION, ((48, 48), (48, 48), (0, 0)), constant_values=243))
    assert "slide_mpp" in problem(lab.post("/v1/jobs", content=region), 400, "malformed_body")
    assert rows_of(lab, submit(lab, region, slide_mpp=1, site=SITE))[0]["tiles"] == "24"


def test_a_slide_without_a_resolution_names_the_parameter_to_give(lab, tmp_path):
    slide = write_pyramid(tmp_path / "a.tiff", (400, 300), {(96, 48): LESION}, mpp=None)
    [row] = rows_of(lab, submit(lab, slide.read_bytes(), name="a.tiff"))
    assert row["message"].startswith("a.tiff does not record its resolution")
    assert "the option slide_mpp" in row["message"]


def test_a_slide_manifest_cannot_lead_outside(lab, root):
    private = write_pyramid(root.parent / "private.tiff", (400, 300), {(96, 48): LESION})
    (root.parent / "private.geojson").write_text("[]")
    (root / "notes.csv").write_text("path,annotations\ncases/plain.tiff,../private.geojson\n")
    [row] = rows_of(lab, submit(lab, path="notes.csv"))
    assert (row["quality"], "outside" in row["message"]) == ("failed", True)
    upload = zipped({"manifest.csv": f"path\n{private}\n{root / 'cases/plain.tiff'}\n"})
    assert "outside" in ended(lab, submit(lab, upload, kind="slides"), "failed")["message"]


def test_a_slide_that_has_changed_is_not_shown_under_its_old_results(lab, root):
    path = write_pyramid(root / "rescanned.tiff", (400, 300), {(96, 48): LESION})
    ended(lab, id := submit(lab, path=path))
    write_pyramid(path, (400, 300), {})
    refused = lab.get(f"/v1/jobs/{id}/slides/0/region", params=BOX)
    assert "has changed" in problem(refused, 404, "not_found")


def test_the_viewer_keeps_few_slides_open_and_not_for_long(root, monkeypatch):
    open_slides.cache_clear()
    closed, close = [], Slide.close
    monkeypatch.setattr(Slide, "close", lambda slide: (closed.append(slide), close(slide)))
    source = root / "cases/plain.tiff", 1, "ignore"
    being_read = open_slides(source, 0)
    for version in range(1, 7):
        open_slides(source, version)
    open_slides.cache_clear()
    assert len(closed) == 6
    del being_read
    assert len(closed) == 7


@pytest.mark.system
def test_the_other_worker_resumes_the_slides_of_one_that_is_killed(toy_bundle, root, tmp_path):
    options = ["--state", tmp_path, "--workers=2", "--job-lease-seconds=2"]
    with serving(toy_bundle, *options) as (server, lab):
        id = submit(lab, forty_slides(root), site=SITE)
        eventually(lambda: job(lab, id)["done"] > 0)
        lock = str(tmp_path / "jobs" / f"job-{id}" / ".scratch.lock")
        [busy] = [w for w in server.workers() if lock in (file.path for file in w.open_files())]
        busy.kill()
        assert 0 < ended(lab, id)["summary"]["resumed"] < 40
        assert len({row["slide"] for row in rows_of(lab, id)}) == 40
        eventually(lambda: set(pictures(tmp_path, id)) == {"overlay.png"})


@pytest.mark.system
def test_slides_are_resumed_and_their_pixels_kept_for_a_time(toy_bundle, root, normals, tmp_path):
    options = {"state": str(tmp_path), "keep_pixels_hours": 1}
    with in_thread(toy_bundle, **options) as (_, lab):
        cancelled, id = submit(lab, forty_slides(root)), submit(lab, forty_slides(root))
        eventually(lambda: job(lab, cancelled)["done"] > 0)
        answer(lab.delete(f"/v1/jobs/{cancelled}"))
        eventually(lambda: job(lab, id)["done"] > 0)
        answer(post(lab, encode(normals[0])))
        assert pictures(tmp_path, cancelled) == []
    with in_thread(toy_bundle, **options) as (_, lab):
        assert 0 < ended(lab, id)["summary"]["resumed"] < 40
        table = csv.DictReader(io.StringIO(lab.get(f"/v1/jobs/{id}/results").text))
        assert len({row["slide"] for row in table}) == 40
        assert lab.get(f"/v1/jobs/{id}/slides/39/region", params=BOX).status_code == 200
        answer(lab.delete(f"/v1/jobs/{id}?purge=true"))
        assert pictures(tmp_path, id) == []
