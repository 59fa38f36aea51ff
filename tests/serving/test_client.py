"""The client against a real server. Keys, TLS and waiting for room are in api/test_auth.py."""

import io
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pcir
from pcir.bundle import NEIGHBOURS, open_bundle, write_bundle
from pcir.bundle.neighbours import pack_neighbours
from pcir.client import ServerError
from pcir.client.connection import from_json
from pcir.data import Row, open_data
from pcir.drift import DriftReport
from pcir.imaging.stain import restain
from pcir_serving.errors import TooManyJobs
from pcir_serving.jobs.table import JobTable
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.serving.calls import encode, eventually, in_thread, zipped
from tests.serving.lab import scan


@pytest.fixture(scope="module")
def served(toy_bundle, tmp_path_factory):
    return shutil.copytree(toy_bundle, tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="module")
def client(served, toy_bundle, synthetic_manifest):
    options = {"shadow": str(toy_bundle), "keep_pixels_hours": 1}
    with (
        in_thread(served, job_roots=[synthetic_manifest.parent], **options) as (server, _),
        pcir.Client(server.url, chunk_size=4) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def frame(synthetic_manifest):
    rows = list(open_data(synthetic_manifest))[::9]
    table = pd.DataFrame(
        [(r.image, r.site, r.slide) for r in rows], columns=["path", "site", "slide"]
    )
    return table.sample(12, random_state=0)


def assert_same(got, wanted):
    assert [r.score or 0 for r in got] == pytest.approx([r.score or 0 for r in wanted], rel=1e-4)
    assert [(r.name, r.site, r.slide, r.status) for r in got] == [
        (r.name, r.site, r.slide, r.status) for r in wanted
    ]


def test_frames_and_a_site_for_each_image_score_as_in_the_library(client, scorer, frame, normals):
    frame = frame.assign(mpp=[4.0] + [1.0] * 11)
    assert_same(results := client.score(frame), scorer.score(frame))
    assert results.to_pandas().status.tolist() == ["rejected"] + ["ok"] * 11
    planes, sites = np.stack(normals[:10]).transpose(0, 3, 1, 2), ["x", "y"] * 5
    assert_same(client.score(planes, sites), scorer.score(planes, sites))


def test_results_say_which_model_gave_them(client, scorer, normals):
    results = client.score(normals[:5], monitor=False)
    assert (results.model, results.revision) == (scorer.bundle.model, scorer.bundle.revision)
    assert results.to_pandas().revision.tolist() == [results.revision] * 5
    assert pickle.loads(pickle.dumps(results)).to_pandas().equals(results.to_pandas())
    assert client.score([]).revision is None


def test_results_give_their_sites_drift(client, normals, caplog):
    faded = [restain(patch, 0.5, 1.5) for patch in normals[:8]] * 32
    results = client.score([normals[0], *faded], ["synthetic-b"] + ["synthetic-a"] * 256)
    states = {site: report.state for site, report in results.drift.items()}
    assert states["synthetic-b"] == results.to_pandas().drift[0] == "warming_up"
    eventually(lambda: client.score(faded[:1], "synthetic-a").drift["synthetic-a"].state == "drift")
    assert "synthetic-a has drifted" in caplog.text


def test_an_image_is_previewed_and_has_no_neighbours_in_a_plain_bundle(client, normals):
    assert Image.open(io.BytesIO(client.preview(normals[0]))).size == (256, 256)
    with pytest.raises(ServerError, match="--keep-patches"):
        client.nearest(normals[0])


def test_drift_is_read_and_reset(client, normals):
    site = "lab 1/v2.0"
    client.score(normals[:8], site, slide="s", patient="p")
    client.score(normals[:8], site, monitor=False)
    assert client.drift(site).patches == 8
    assert site in [report.site for report in client.drift_reports()]
    assert [slide.patches for slide in client.slides(site, slide="s", patient="p")] == [8]
    client.reset_drift(site)
    assert client.drift(site).patches == 0
    assert client.drift_history(site)[-1]["event"] == "reset"


def test_a_job_is_uploaded_awaited_downloaded_and_reviewed(client, scorer, normals, tmp_path):
    patches = {f"{number}.png": encode(patch) for number, patch in enumerate(normals[:3])}
    (tmp_path / "a.zip").write_bytes(zipped(patches))
    job = client.wait_for_job(client.submit_job(tmp_path / "a.zip", site="007"))
    assert (job.done, job.revision, job.name) == (3, scorer.bundle.revision, "a.zip")
    table = client.job_results(job).to_pandas()
    assert table.score.tolist() == pytest.approx([r.score for r in scorer.score(normals[:3])])
    assert table.equals(client.job_results(job.id, "parquet").to_pandas())

    assert client.send_feedback(table.assign(label=[0, 1, None]))["received"] == 2
    assert [site["labels"] for site in client.feedback("007")] == [2]
    manifest = client.feedback_manifest("007").save(tmp_path / "reviewed.csv")
    assert [(row.site, row.label) for row in open_data(manifest)] == [("007", False), ("007", True)]

    earlier = table.assign(label=0, site="008", slide=[31, 31, None])
    client.send_feedback(earlier, revision="0" * 12, sampling="random")
    [site] = client.feedback("008")
    assert (site["revision"], site["sampling"]) == ("0" * 12, "random")
    assert set(client.feedback_manifest("008").to_pandas().slide.dropna()) == {"31"}

    assert job.id in [kept.id for kept in client.jobs()]
    client.cancel_job(job, purge=True)
    with pytest.raises(ServerError) as raised:
        client.job(job)
    assert raised.value.status == 404


def test_a_slide_is_uploaded_and_its_results_are_fetched(client, tmp_path):
    slide = write_pyramid(tmp_path / "a.tiff", (340, 300), {(48, 48): tissue(4, 5)})
    job = client.wait_for_job(client.submit_job(slide, site="synthetic-a"))
    [entry] = client.job_slides(job)
    assert client.job_results(job).to_pandas().tiles.tolist() == [entry["tiles"]] == [20]
    assert client.job_slide(job, entry["index"])["revision"] == job.revision
    assert client.job_slide_file(job, entry["index"], "tiles.csv").count(b"\n") == 21
    jpeg = client.job_slide_region(job, entry["index"], x=0, y=0, width=200, height=100, size=50)
    assert Image.open(io.BytesIO(jpeg)).size == (50, 25)


def test_the_worklist_is_paged_reviewed_and_exported(client, tmp_path):
    for seed in range(3):
        client.wait_for_job(client.submit_job(scan(tmp_path / f"{seed}.tif", seed), site="ward"))
    first, second, _ = rows = list(client.worklist(site="ward", limit=2))
    assert set(client.draw_slides(3, site="ward")) == {row["id"] for row in rows}
    assert client.review(first["id"], "anomalous", "A focus.")["review"]["note"] == "A focus."
    client.review(second["id"], "normal")
    client.review(second["id"], None)
    assert len(list(client.worklist(site="ward", state="unreviewed"))) == 2

    label = {"path": "a.png", "site": "ward", "label": False, "is_anomaly": True}
    [id] = client.send_feedback([label], revision=first["revision"])["ids"]
    client.withdraw_label(id)
    assert client.feedback_manifest("ward").to_pandas().slide.tolist() == [first["slide"]]


def test_an_upload_is_sent_whole_again_after_a_429(client, normals, tmp_path, monkeypatch):
    def full_at_first(table, *arguments, **options):
        monkeypatch.setattr(JobTable, "add", add)
        raise TooManyJobs("The queue of jobs is full.")

    add = JobTable.add
    (tmp_path / "a.zip").write_bytes(zipped({"a.png": encode(normals[0])}))
    monkeypatch.setattr(TooManyJobs, "headers", {"Retry-After": "0"})
    monkeypatch.setattr(JobTable, "add", full_at_first)
    assert client.wait_for_job(client.submit_job(tmp_path / "a.zip")).done == 1


def test_a_job_that_fails_raises_its_cause(client, synthetic_manifest):
    job = client.submit_job(path=synthetic_manifest, layout="site")
    with pytest.raises(pcir.PcirError, match=r"ended as failed\. .*layout"):
        client.wait_for_job(job)


def test_the_server_describes_itself(client, scorer):
    assert client.is_live() and client.is_ready()  # noqa: PT018
    assert "pcir_" in client.metrics()
    assert "/v1/score" in client.openapi()["paths"]
    assert client.shadow()["shadow"]["revision"] == scorer.bundle.revision


def test_a_newer_servers_states_and_fields_are_taken():
    signals = {"new": {"value": 1, "threshold": 2, "more": 3}}
    report = from_json(DriftReport, {"site": "a", "state": "new", "more": 1, "signals": signals})
    assert (report.state, report.signals["new"].threshold) == ("new", 2)


def test_a_reload_that_loses_a_site_is_refused_unless_forced(client, served, caplog):
    bundle = open_bundle(served)
    one_site = replace(bundle.calibration, sites={"synthetic-a": bundle.calibration.pooled})
    written = write_bundle(served, bundle.metadata, one_site, bundle.contents(), force=True)
    with pytest.raises(ServerError) as raised:
        client.reload()
    assert raised.value.code == "calibration_lost"
    caplog.clear()
    assert client.reload(force=True)["lost_sites"] == ["synthetic-b"]
    assert "synthetic-b" in caplog.text
    assert client.describe()["revision"] == written.revision


def test_a_reload_between_requests_is_told_row_by_row(client, served, scorer, normals, caplog):
    old = open_bundle(served)
    kept = pack_neighbours([Row("", normals[0], "leeds")], normals[0].shape[0], scorer.embed)
    metadata = old.metadata.model_copy(update={"false_alarm_rate": 0.1})
    new = write_bundle(served, metadata, old.calibration, old.contents() | {NEIGHBOURS: kept})

    class Reloading:
        def read(self):
            client.reload()
            return normals[0]

    results = client.score([normals[0], Reloading()], slide=["a", "b"], monitor=False)
    assert results.revision is None
    assert "reloaded meanwhile" in caplog.text
    results.reverse()
    assert results.to_pandas().revision.tolist() == [new.revision, old.revision]
    [nearest] = client.nearest(normals[0])
    assert (nearest.site, nearest.distance) == ("leeds", pytest.approx(0, abs=1e-4))
