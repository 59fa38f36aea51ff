"""Jobs, through a real server."""

import io
import os
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import PurePosixPath

import numpy as np
import pytest

from pcir.batch import score_dataset
from pcir.data import open_data
from tests.serving.calls import (
    answer,
    encode,
    ended,
    eventually,
    in_thread,
    job,
    long_archive,
    metric,
    npy,
    post,
    problem,
    rows_of,
    submit,
    zipped,
)


@pytest.fixture(scope="module")
def place(tmp_path_factory, normals):
    """An allowed root, and a folder beside it whose name begins alike."""
    place = tmp_path_factory.mktemp("jobs")
    for name in ("root/patches/a.png", "root-private/secret.png"):
        (place / name).parent.mkdir(parents=True)
        (place / name).write_bytes(encode(normals[0]))
    return place


@pytest.fixture(scope="module")
def server(toy_bundle, place, synthetic_manifest):
    roots = place / "root", synthetic_manifest.parent
    limits = {"max_jobs": 2, "max_job_mib": 8}
    with in_thread(toy_bundle, state=str(place / "state"), job_roots=roots, **limits) as started:
        yield started


@pytest.fixture
def lab(server):
    return server[1]


def kept(place, id):
    found = os.walk(place / "state/jobs" / f"job-{id}")  # It passes over what is being deleted.
    return sorted(name for _, folders, files in found for name in folders + files)


def test_a_path_gives_the_file_that_pcir_score_writes(lab, scorer, synthetic_manifest, tmp_path):
    id = submit(lab, path=synthetic_manifest)
    summary = score_dataset(scorer, open_data(synthetic_manifest), tmp_path / "expected.csv")
    found = ended(lab, id)
    assert (found["total"], found["done"], found["model"]) == (432, 432, scorer.bundle.model)
    assert found["summary"]["sites"]["synthetic-a"]["ok"] == summary.sites["synthetic-a"].ok
    assert lab.get(f"/v1/jobs/{id}/results").content == (tmp_path / "expected.csv").read_bytes()
    problem(lab.get("/v1/drift/synthetic-a"), 404, "not_found")


def test_an_upload_is_scored_and_then_deleted(server, place, scorer, normals):
    process, lab = server
    files = {"export/=patient-17.png": encode(normals[0]), "export/torn.png": b"\x89PNG"}
    id = submit(lab, zipped(files), site="Synthetic-A")
    good, torn = rows_of(lab, id)
    assert (good["path"], good["site"]) == ("'=patient-17.png", "synthetic-a")
    assert float(good["score"]) == pytest.approx(scorer.score(normals[:1])[0].score)
    assert torn["status"] == "rejected"
    eventually(lambda: "scratch" not in kept(place, id))
    assert not any(name.endswith(".png") for name in kept(place, id))
    assert "patient-17" not in process.log() + lab.get("/metrics").text

    assert answer(lab.delete(f"/v1/jobs/{id}"))["state"] == "done"
    assert len(rows_of(lab, id)) == 2
    answer(lab.delete(f"/v1/jobs/{id}", params={"purge": True}))
    problem(lab.get(f"/v1/jobs/{id}"), 404, "not_found")
    assert kept(place, id) == []


def test_parquet_is_what_pcir_score_writes_too(lab, place, scorer, normals, tmp_path):
    folder = place / "root/names"
    folder.mkdir()
    for name in ("=1.png", "'quoted.png", "two\r\nlines, ø.png"):
        (folder / name).write_bytes(encode(normals[0]))
    (folder / "empty.png").touch()
    score_dataset(scorer, open_data(folder), tmp_path / "expected.parquet")
    id = ended(lab, submit(lab, path=folder))["id"]
    table = lab.get(f"/v1/jobs/{id}/results", params={"format": "parquet"}).content
    assert table == (tmp_path / "expected.parquet").read_bytes()


def test_a_tar_names_its_sites_by_folder(lab, place):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(place / "root/patches", "synthetic-b")
    [row] = rows_of(lab, submit(lab, packed.getvalue()))
    assert (row["path"], row["site"]) == ("synthetic-b/a.png", "synthetic-b")


@pytest.mark.parametrize("manifest", ["Manifest.CSV", "synthetic-b/manifest.csv"])
def test_an_archives_manifest_is_not_passed_over(lab, normals, manifest):
    image = str(PurePosixPath(manifest).with_name("a.png"))
    files = {image: encode(normals[0]), manifest: "path,site,slide\na.png,synthetic-a,007\n"}
    [row] = rows_of(lab, submit(lab, zipped(files)))
    assert (row["site"], row["slide"]) == ("synthetic-a", "007")


def test_a_folders_manifest_speaks_for_it_unless_it_lies_outside(lab, place, normals):
    (folder := place / "root/listed").mkdir()
    (folder / "a.png").write_bytes(encode(normals[0]))
    (folder / "manifest.csv").write_text("path,site,slide\na.png,synthetic-a,007\n")
    [row] = rows_of(lab, submit(lab, path=folder))
    assert (row["site"], row["slide"], row["status"]) == ("synthetic-a", "007", "ok")

    outside = (folder / "manifest.csv").rename(place / "root-private/manifest.csv")
    (folder / "manifest.csv").symlink_to(outside)
    message = ended(lab, submit(lab, path=folder), "failed")["message"]
    (folder / "manifest.csv").unlink()
    assert "manifest.csv is outside" in message


def test_a_job_says_how_its_archive_was_read(lab, scorer, normals):
    files = {f"cases/patient-{n}/a.png": encode(normals[n]) for n in range(2)}
    files |= {"cases/patient-0/notes.docx": b"", "cases/patient-1/scan.pdf": b""}
    found = ended(lab, submit(lab, zipped(files), name="March.zip"))
    assert (found["name"], found["kind"]) == ("March.zip", "patches")
    assert found["revision"] == scorer.bundle.revision
    assert found["description"].startswith("cases: a folder of 2 images, read as patient/image")
    assert sum(found["skipped"].values()) == 2
    by_site = ended(lab, submit(lab, zipped(files), layout="_/site"))
    assert list(by_site["summary"]["sites"]) == ["patient-0", "patient-1"]


def test_labels_and_arrays_are_read_as_pcir_score_reads_them(lab, normals):
    files = {"a.png": encode(normals[0]), "manifest.csv": "path,label\na.png,maybe\n"}
    assert [row["status"] for row in rows_of(lab, submit(lab, zipped(files)))] == ["ok"]
    stack = zipped({"patches.npy": npy(np.stack(normals[:3]))})
    assert [row["status"] for row in rows_of(lab, submit(lab, stack))] == ["ok"] * 3


def test_a_large_region_among_patches_is_rejected_as_one(lab, normals):
    files = {"a.png": encode(normals[0]), "b.png": encode(np.tile(normals[0], (16, 16, 1)))}
    patch, region = rows_of(lab, submit(lab, zipped(files)))
    assert (patch["status"], region["status"]) == ("ok", "rejected")
    assert "pcir slide" in region["message"]


def test_a_job_that_meets_a_locked_store_is_no_job(lab, place, normals):
    before = set((place / "state").glob("jobs/*")), answer(lab.get("/v1/jobs"))
    archive = zipped({"a.png": encode(normals[0])})
    with closing(sqlite3.connect(place / "state/state.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor(3) as pool:  # More than the server has threads for the store.
            for response in pool.map(lambda _: lab.post("/v1/jobs", content=archive), range(3)):
                problem(response, 503, "state_unavailable")
    later = ended(lab, submit(lab, archive))
    answer(lab.delete(f"/v1/jobs/{later['id']}?purge=true"))
    assert answer(lab.get("/v1/jobs")) == before[1]
    eventually(lambda: set((place / "state").glob("jobs/*")) <= before[0])


def test_a_job_belongs_to_its_keys_name_and_outlasts_the_key(toy_bundle, normals, tmp_path):
    def as_(key):
        return {"headers": {"Authorization": f"Bearer {key}"}}

    keys = "a role=score name=scanner,b role=score name=other"
    with in_thread(toy_bundle, state=str(tmp_path), api_keys=keys) as (_, lab):
        lab.headers["Authorization"] = "Bearer a"
        id = ended(lab, submit(lab, zipped({"a.png": encode(normals[0])})))["id"]
        assert answer(lab.get("/v1/jobs", **as_("b")))["jobs"] == []
        problem(lab.get(f"/v1/jobs/{id}/results", **as_("b")), 404, "not_found")
        problem(lab.delete(f"/v1/jobs/{id}?purge=true"), 403, "forbidden")
    keys = "c role=score name=scanner,d role=review,e"
    with in_thread(toy_bundle, state=str(tmp_path), api_keys=keys) as (_, lab):
        for key in "cde":
            assert [job["id"] for job in answer(lab.get("/v1/jobs", **as_(key)))["jobs"]] == [id]
        problem(lab.delete(f"/v1/jobs/{id}", **as_("d")), 403, "forbidden")


def test_a_table_is_read_as_it_is_declared(lab, normals):
    files = {
        "a.png": encode(normals[0]),
        "manifest.csv": "path,ward\na.png,Győr\n".encode("cp1250"),
    }
    assert "the option encoding" in ended(lab, submit(lab, zipped(files)), "failed")["message"]
    [row] = rows_of(lab, submit(lab, zipped(files), encoding="cp1250", columns="site=ward"))
    assert row["site"] == "győr"
    problem(lab.post("/v1/jobs?encoding=rot13", content=zipped(files)), 422, "invalid_parameter")


def test_a_misspelt_parameter_is_refused(lab):
    id = ended(lab, submit(lab, path="patches"))["id"]
    problem(lab.get(f"/v1/jobs/{id}/results?fromat=parquet"), 422, "invalid_parameter")
    problem(lab.delete(f"/v1/jobs/{id}?prge=true"), 422, "invalid_parameter")


def test_progress_the_limit_and_cancelling(lab, place, normals):
    archive = long_archive(normals[0], 20_000)
    running, queued = submit(lab, archive), submit(lab, archive)
    problem(lab.post("/v1/jobs", content=archive), 429, "too_many_jobs")
    assert [each["id"] for each in answer(lab.get("/v1/jobs"))["jobs"][:2]] == [queued, running]
    eventually(lambda: job(lab, running)["done"] > 0)
    assert job(lab, running)["total"] == 20_000
    assert [metric(lab, "pcir_jobs", state=state) for state in ("queued", "running")] == [1, 1]
    answer(post(lab, encode(normals[0])))
    problem(lab.get(f"/v1/jobs/{running}/results"), 409, "conflict")
    for id in (queued, running):
        assert answer(lab.delete(f"/v1/jobs/{id}"))["state"] == "cancelled"
    eventually(lambda: kept(place, queued) == kept(place, running) == [])
    ended(lab, running, "cancelled")


def test_a_path_cannot_leave_the_roots(lab, place):
    (place / "root/way-out").symlink_to(place / "root-private")
    outside = [place / "root-private", "../root-private", "way-out", "../absent", "memory://a"]
    for path in outside:
        assert "outside" in problem(
            lab.post("/v1/jobs", json={"path": str(path)}), 403, "forbidden"
        )
    problem(lab.post("/v1/jobs", json={"path": "absent"}), 422, "invalid_parameter")

    message = ended(lab, submit(lab, path="."), "failed")["message"]
    assert "way-out is outside" in message
    assert "secret" not in message


def test_a_manifests_own_paths_cannot_leave(lab, place):
    secret = place / "root-private/secret.png"
    (place / "root/link.png").symlink_to(secret)
    os.mkfifo(place / "root/pipe.png")
    outside = [secret, "../root-private/secret.png", "../absent.png", "link.png"]
    outside += [f"file://{secret}", f"local://{secret}", "memory://a.png"]
    manifest = "\n".join(map(str, ["path", "patches/a.png", "pipe.png", *outside]))
    (place / "root/list.csv").write_text(manifest)
    good, pipe, *others = rows_of(lab, submit(lab, path="list.csv"))
    assert (good["status"], pipe["status"]) == ("ok", "rejected")
    assert ["outside" in row["message"] for row in others] == [True] * len(outside)

    # An upload may not read the roots either, nor the jobs beside it.
    manifest = f"path\n{place / 'root/patches/a.png'}\n../upload\n"
    rows = rows_of(lab, submit(lab, zipped({"manifest.csv": manifest})))
    assert ["outside" in row["message"] for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        ("path,mpp\na.png,maybe\n", "manifest.csv line 2: "),
        ("path" + "," * 3_000_000, "manifest.csv"),
        ("PAR1", "manifest.csv"),
        ("path,site" + "".join(f"\na.png,s{n}" for n in range(257)), "The data names over 256"),
    ],
    ids=["value", "line", "parquet", "sites"],
)
def test_bad_data_fails_the_job_with_the_reason(lab, place, manifest, reason):
    id = submit(lab, zipped({"manifest.csv": manifest}))
    assert ended(lab, id, "failed")["message"].startswith(reason)
    eventually(lambda: kept(place, id) == [])


def test_a_refused_upload_leaves_nothing(lab, place, normals):
    before = set((place / "state").glob("jobs/*"))
    problem(lab.post("/v1/jobs", content=encode(normals[0])), 400, "malformed_body")
    problem(lab.post("/v1/jobs", json={"paht": "patches"}), 400, "malformed_body")
    endless = iter([zipped({"a": ""}), *[bytes(2**20)] * 8])
    problem(lab.post("/v1/jobs", content=endless), 413, "too_many_bytes")
    assert set((place / "state").glob("jobs/*")) <= before
