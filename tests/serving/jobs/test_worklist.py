"""The lab's worklist and its export, through a real server."""

import csv
import io
import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from pcir.data import UNDECLARED
from pcir.slides import open_patches
from tests.serving.calls import (
    answer,
    drift,
    encode,
    ended,
    eventually,
    in_thread,
    metric,
    problem,
    submit,
    zipped,
)
from tests.serving.lab import SITE, review, scan, with_verdicts, worklist
from tests.toy import SIDE

BOX = {"x": 96, "y": 48, "width": 48, "height": 48}
KEYS = "s role=score name=scanner,o role=score,r role=review name=ann,m role=monitor,a name=root"


@pytest.fixture(scope="module")
def bundle(toy_bundle, tmp_path_factory):
    return with_verdicts(toy_bundle, tmp_path_factory.mktemp("verdicts"))


@pytest.fixture
def root(tmp_path):
    """A scanner's folder, in which every case's file has the same name."""
    scan(tmp_path / "scans/case-1/HE.tif", 1)
    scan(tmp_path / "scans/case-2/HE.tif", 2, has_lesion=True)
    return tmp_path / "scans"


@pytest.fixture
def start(bundle, root, tmp_path):
    def start(**settings):
        return in_thread(bundle, state=str(tmp_path / "state"), job_roots=(root,), **settings)

    return start


def score(lab, path=".", **query):
    return ended(lab, submit(lab, path=path, site=SITE, **query))


def cases(lab, **query):
    return [row["path"].split("/")[-2] for row in worklist(lab, **query)]


def exported(lab, **query):
    text = lab.get("/v1/feedback", params={"format": "csv", **query}).text
    return list(csv.DictReader(io.StringIO(text)))


def age(tmp_path, days, where="1"):
    with closing(sqlite3.connect(tmp_path / "state/state.sqlite")) as database, database:
        change = f"scored_at = scored_at - {days}*86400, reviewed_at = reviewed_at - {days}*86400"
        database.execute(f"UPDATE pcir_worklist SET {change} WHERE {where}")


def test_rows_and_their_results_outlive_jobs_keys_and_restarts(start, root):
    (root / "case-3").mkdir()
    (root / "case-3/HE.svs").write_bytes(b"II*\0")
    with start(max_ended_jobs=1) as (server, lab):
        first = score(lab)["id"]
        flagged, plain, torn = worklist(lab)
        assert [row["is_anomaly"] for row in (flagged, plain, torn)] == [True, False, None]
        assert (cases(lab), torn["quality"]) == (["case-2", "case-1", "case-3"], "failed")
        review(lab, plain, "normal", "reactive\nchanges")
        last = score(lab, "case-1")["id"]
        eventually(lambda: lab.get(f"/v1/jobs/{first}").status_code == 404)
        answer(lab.delete(f"/v1/jobs/{last}?purge=true"))
        assert metric(lab, "pcir_worklist_unreviewed", site=SITE) == 2
        assert metric(lab, "pcir_worklist_flagged_since_seconds", site=SITE) > 1e9
        assert metric(lab, "pcir_unusable_slides_total", site=SITE) == 1
        assert not any(name in server.log() + lab.get("/metrics").text for name in ("HE.", "case-"))
    with start(api_keys="k") as (_, lab):
        lab.headers["Authorization"] = "Bearer k"
        assert cases(lab, state="unreviewed") == ["case-2", "case-3"]
        [reviewed] = worklist(lab, state="reviewed")
        assert reviewed["review"] | {"time": None} == {
            "diagnosis": "normal",
            "by": "anonymous",
            "time": None,
            "note": "reactive\nchanges",
        }
        url = f"/v1/worklist/{flagged['id']}"
        assert answer(lab.get(url))["top_tiles"][0]["is_anomaly"]
        assert answer(lab.get(f"{url}/files/regions.geojson"))["features"]
        assert lab.get(f"{url}/region", params=BOX).headers["content-type"] == "image/jpeg"


def test_two_revisions_are_ranked_apart_and_share_a_review(start):
    with start() as (_, lab):
        score(lab)
        review(lab, worklist(lab)[0], "anomalous")
    with start(false_alarm_rate=0.1) as (_, lab):
        newer = score(lab)["revision"]
        rows = worklist(lab)
        assert [row["revision"] == newer for row in rows] == [True, True, False, False]
        assert [bool(row["review"]) for row in rows] == [True, False, True, False]
        answer(lab.delete(f"/v1/worklist/{rows[0]['id']}/review"))
        assert worklist(lab, state="reviewed") == []


def test_a_nightly_run_takes_only_what_is_new_and_whole(start, root):
    def settle():
        for file in root.rglob("*.tif"):
            os.utime(file, (1e9, 1e9))

    settle()
    with start() as (_, lab):
        assert score(lab, only_new=True)["total"] == 2
        whole = scan(root / "case-3/HE.tif", 3).read_bytes()
        (root / "case-3/HE.tif").write_bytes(whole[:100])
        night = score(lab, only_new=True)
        assert (night["total"], len(worklist(lab))) == (0, 2)
        assert night["skipped"] == {"slides scored before": 2, "slides still being written": 1}
        score(lab, only_new=True, min_age=0)
        assert worklist(lab)[-1]["quality"] == "failed"
        (root / "case-3/HE.tif").write_bytes(whole)
        settle()
        assert score(lab, only_new=True)["total"] == 1
        assert score(lab)["total"] == 3
        assert sorted(cases(lab)) == ["case-1", "case-2", "case-3"]
        assert drift(lab, SITE)["slides"] == 3
        (root / "empty").mkdir()
        assert score(lab, "empty", only_new=True)["total"] == 0


def test_an_upload_that_is_sent_again_is_one_row_and_keeps_its_folder(start, root):
    with start(keep_pixels_hours=1, max_ended_jobs=1) as (_, lab):
        for case in ("case-1", "case-2", "case-1"):
            body = (root / case / "HE.tif").read_bytes()
            ended(lab, submit(lab, body, name=f"../{case}/HE.tif", site=SITE))
        rows = worklist(lab)
        assert [row["path"] for row in rows] == ["case-2/HE.tif", "case-1/HE.tif"]
        assert all(answer(lab.get(f"/v1/worklist/{row['id']}"))["has_pixels"] for row in rows)
        review(lab, rows[0], "anomalous")
        assert os.path.isfile(exported(lab)[0]["path"])  # noqa: PTH113


def test_deleted_uploads_of_one_name_are_exported_under_two(start, root):
    with start() as (_, lab):
        for case in ("case-1", "case-2"):
            ended(lab, submit(lab, (root / case / "HE.tif").read_bytes(), name="HE.tif"))
        for row in worklist(lab):
            review(lab, row, "normal")
        eventually(lambda: all(row["path"].startswith("default/HE-") for row in exported(lab)))
        assert len({row["path"] for row in exported(lab)}) == 2


def test_a_diagnosis_is_not_exported_for_the_slide_that_took_its_files_place(start, root):
    with start() as (_, lab):
        score(lab, "case-2")
        review(lab, first := worklist(lab)[0], "anomalous")
        scan(root / "case-2/HE.tif", 7)
        score(lab, "case-2")
        review(lab, worklist(lab, state="unreviewed")[0], "normal")
        paths = {row["label"]: row["path"] for row in exported(lab)}
    assert paths == {"0": str(root / "case-2/HE.tif"), "1": f"{first['folder']}/HE.tif"}


def test_retention_takes_no_unreviewed_row_and_brings_none_back(start, tmp_path):
    with start() as (_, lab):
        score(lab)
        waiting, reviewed = worklist(lab)
        review(lab, reviewed, "normal")
    age(tmp_path, 31)
    with start(keep_reviewed_days=30) as (_, lab):
        eventually(lambda: cases(lab) == ["case-2"])
        assert os.listdir(tmp_path / "state/jobs/worklist") == [waiting["id"]]  # noqa: PTH208
        assert score(lab, only_new=True, min_age=0)["total"] == 0
        problem(lab.delete(f"/v1/worklist/{waiting['id']}"), 409, "conflict")
        assert lab.delete(f"/v1/worklist/{waiting['id']}?force=true").status_code == 204
        assert worklist(lab) == []


def test_expiry_leaves_no_day_that_counts_as_reviewed_in_full(start, tmp_path):
    with start() as (_, lab):
        score(lab)
        flagged, plain = worklist(lab)
        review(lab, flagged, "normal")  # The day's one false positive.
    age(tmp_path, 31)
    with start(keep_reviewed_days=30) as (_, lab):
        eventually(lambda: cases(lab) == ["case-1"])
        assert answer(lab.post("/v1/worklist/draw"))["ids"] == []
        review(lab, plain, "normal")
        assert [row["sampling"] for row in exported(lab)] == ["selected"]
        assert [each["sampling"] for each in answer(lab.get("/v1/feedback"))["slides"]] == [
            "selected"
        ]


@pytest.mark.parametrize("again", ["by path", "as an upload", "to another revision"])
def test_sending_anothers_slide_shows_neither_its_patient_nor_its_review(start, root, again):
    (root / "named.csv").write_text("path,slide,patient\ncase-2/HE.tif,S2,Vos\n")
    (root / "bare.csv").write_text("path,slide\ncase-2/HE.tif,S2\n")
    with start(api_keys=KEYS) as (_, lab):
        lab.headers["Authorization"] = "Bearer s"
        score(lab, "named.csv")
        [row] = worklist(lab)
        lab.headers["Authorization"] = "Bearer r"
        review(lab, row, "anomalous", "a private note")
    rate = 0.1 if again == "to another revision" else None
    with start(api_keys=KEYS, false_alarm_rate=rate) as (_, lab):
        lab.headers["Authorization"] = "Bearer o"
        files = {"HE.tif": (root / "case-2/HE.tif").read_bytes()}
        archive = zipped(files | {"manifest.csv": "path,slide,patient\nHE.tif,S2,Vos2\n"})
        is_upload = again == "as an upload"
        id = ended(lab, submit(lab, archive, site=SITE))["id"] if is_upload else None
        id = id or score(lab, "bare.csv")["id"]
        own = answer(lab.get(f"/v1/jobs/{id}/slides/0"))
        assert (own["is_anomaly"], own["patient"]) == (True, "Vos2" if is_upload else None)
        assert worklist(lab) == worklist(lab, find="vos") == worklist(lab, state="reviewed") == []
        lab.headers["Authorization"] = "Bearer r"
        rows = worklist(lab, find="vos")
        assert len(rows) == 1 + bool(rate)
        for row in rows:
            assert "Vos" in (row["patient"], *row["earlier_patients"])
            assert row["review"]["note"] == "a private note"


def test_each_role_does_its_part_and_the_audit_log_names_the_key(start, tmp_path):
    with start(api_keys=KEYS, audit_log=tmp_path / "audit") as (_, lab):

        def status(key, method, path, **body):
            headers = {"Authorization": f"Bearer {key}"}
            return lab.request(method, path, headers=headers, **body).status_code

        lab.headers["Authorization"] = "Bearer s"
        job = score(lab)["id"]
        row, url = worklist(lab)[0], f"/v1/worklist/{worklist(lab)[0]['id']}"
        assert [status(key, "GET", url) for key in "sorma"] == [200, 404, 200, 403, 200]
        body = {"json": {"diagnosis": "anomalous"}}
        assert [status(key, "POST", f"{url}/review", **body) for key in "smr"] == [403, 403, 200]
        body = {"json": {"labels": [{"path": "a.png", "label": True, "is_anomaly": True}]}}
        assert [status(key, "POST", "/v1/feedback", **body) for key in "smr"] == [403, 403, 200]
        assert [status(key, "GET", "/v1/feedback?format=csv") for key in "smr"] == [403, 403, 200]
        assert [status(key, "GET", "/v1/drift") for key in "smr"] == [403, 200, 200]
        for path in (f"/v1/drift/{SITE}", f"/v1/jobs/{job}?purge=true", url):
            assert [status(key, "DELETE", path) < 300 for key in "smra"] == [0, 0, 0, 1]
        lab.headers["Authorization"] = "Bearer o"
        assert worklist(lab) == answer(lab.get("/v1/worklist/backlog"))["waiting"] == []
    lines = list(map(json.loads, (tmp_path / "audit").read_text().splitlines()))
    assert {line["event"]: line["key"] for line in lines} == {
        **dict.fromkeys(["verdict", "slide_verdict"], "scanner"),
        **dict.fromkeys(["review", "label", "export"], "ann"),
        **dict.fromkeys(["reset", "purge"], "root"),
    }
    of_slide = {line["event"] for line in lines if line.get("slide") == row["slide"]}
    assert of_slide == {"verdict", "slide_verdict", "review", "purge"}


def test_only_a_finished_period_or_draw_is_unbiased(start, root, tmp_path):
    def samplings(**query):
        return {row["path"].split("/")[-2]: row["sampling"] for row in exported(lab, **query)}

    with start() as (_, lab):
        score(lab)
        flagged, plain = worklist(lab)
        review(lab, flagged, "anomalous")
        assert (samplings(), samplings(sampling="random")) == ({"case-2": "selected"}, {})
        review(lab, plain, "normal")
        age(tmp_path, 1)
        scan(root / "case-3/HE.tif", 3, has_lesion=True)
        scan(root / "case-4/HE.tif", 4)
        scan(root / "case-5/HE.tif", 5)
        score(lab, only_new=True, min_age=0)
        today = worklist(lab, state="unreviewed")
        review(lab, today[0], "anomalous")
        assert samplings() == {"case-1": "complete", "case-2": "complete", "case-3": "selected"}
        measured = {each["sampling"]: each for each in answer(lab.get("/v1/feedback"))["slides"]}
        assert measured["complete"]["false_positive_rate"]["count"] == 1

        draw = f"/v1/worklist/draw?size=2&since={today[0]['scored_at'][:10]}"
        assert len(answer(lab.post(draw))["ids"]) == 2
        problem(lab.post(draw), 409, "conflict")
        assert "random" not in samplings().values()
        for row in worklist(lab, state="drawn"):
            review(lab, row, "normal")
        assert len(samplings(sampling="random")) in (4, 5)  # The draw may have finished the day.


def test_one_export_holds_slides_tiles_and_patches(start, root, normals, tmp_path):
    (patch := tmp_path / "patch.png").write_bytes(encode(normals[0]))
    with start() as (_, lab):
        score(lab)
        flagged, plain = worklist(lab)
        review(lab, plain, "normal")
        # Dismissing a hot spot says nothing of its slide.
        tile = {"path": "HE.tif#xywh=96,48,48,48", "image_id": flagged["id"], "site": SITE}
        labels = [tile | {"label": False}, {"path": str(patch), "label": True, "site": SITE}]
        body = {"labels": [label | {"is_anomaly": True} for label in labels]}
        answer(lab.post("/v1/feedback", json=body))
        assert cases(lab, state="unreviewed") == ["case-2"]
        (manifest := tmp_path / "elsewhere/reviews.csv").parent.mkdir()
        manifest.write_bytes(lab.get("/v1/feedback?format=csv").content)
        assert {row["mpp"] for row in exported(lab)} == {"1.0"}
    rows = list(open_patches(manifest, UNDECLARED, mpp=1.0, tile_size=SIDE))
    assert sorted((row.slide or "", row.label, row.slide_label) for row in rows) == sorted(
        [("", True, None), (flagged["slide"], False, None), *[(plain["slide"], False, False)] * 24]
    )
    assert all(row.is_selected for row in rows)


def test_the_slides_of_a_job_that_the_worklist_missed_are_listed_later(start, tmp_path):
    with start() as (_, lab):
        score(lab)
        before = worklist(lab)
    shutil.rmtree(tmp_path / "state/jobs/worklist")
    with closing(sqlite3.connect(tmp_path / "state/state.sqlite")) as database, database:
        database.executescript("DELETE FROM pcir_worklist; UPDATE pcir_jobs SET is_listed = NULL")
    with start() as (_, lab):
        eventually(lambda: worklist(lab) == before)
        assert answer(lab.get(f"/v1/worklist/{before[0]['id']}"))["has_pixels"]
