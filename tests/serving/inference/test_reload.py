import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pcir
from pcir.bundle import open_bundle, write_bundle
from tests.serving.calls import (
    answer,
    await_more,
    drift,
    encode,
    eventually,
    job,
    long_archive,
    post,
    problem,
    rows_of,
    serving,
    submit,
    under_load,
)
from tests.toy import write_toy_bundle


@pytest.mark.system
def test_every_worker_changes_model_and_no_request_fails(
    toy_bundle, synthetic_manifest, normals, tmp_path
):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    old, image = pcir.load(bundle, threads=1), encode(normals[0])
    newer = write_toy_bundle(tmp_path / "newer", synthetic_manifest, seed=1)
    new = pcir.load(newer, threads=1)
    scores = {each.bundle.model: each.score([image])[0].score for each in (old, new)}

    with serving(bundle, "--workers=2") as (server, client):
        for _ in range(3):
            answer(post(client, image, site="quiet"))
        with under_load(lambda: post(client, image, site="busy"), threads=2) as responses:
            (bundle / "scorer.onnx").write_bytes(b"damaged")
            with ThreadPoolExecutor(2) as pool:
                both = pool.map(client.post, ["/v1/model/reload"] * 2)
                rival, refused = sorted(both, key=lambda response: response.status_code)
            assert "is damaged" in problem(refused, 422, "bad_bundle")
            assert rival.status_code in (409, 422)
            await_more(responses)
            assert {answer(each)["model"] for each in responses[:]} == {old.bundle.model}

            shutil.copytree(newer, bundle, dirs_exist_ok=True)
            id = submit(client, long_archive(normals[0], 1500))
            eventually(lambda: job(client, id)["state"] != "queued")
            assert answer(client.post("/v1/model/reload"))["model"] == new.bundle.model
            assert server.log().count(f"Now serving toy {new.bundle.model:.12}") == 2
            await_more(responses)

        bodies = list(map(answer, responses))
        assert bodies[-1]["model"] == new.bundle.model
        for body in bodies:
            assert body["results"][0]["score"] == pytest.approx(scores[body["model"]])
            assert body["drift"]["state"] != "unavailable"
        found = [float(row["score"]) for row in rows_of(client, id)]
        assert found == pytest.approx([scores[job(client, id)["model"]]] * 1500)

        # The old model's window says nothing of the new one's features. Its history stays.
        problem(client.get("/v1/drift/quiet"), 404, "not_found")
        assert answer(client.get("/v1/drift/quiet/history"))["points"]
        assert answer(post(client, image, site="quiet"))["drift"]["patches"] == 1
        assert drift(client, "quiet")["state"] == "warming_up"
        assert "Traceback" not in server.log()


def replace_worker(server, client):
    [worker] = server.workers()
    worker.kill()
    eventually(lambda: server.workers() not in ([], [worker]))
    return answer(client.get("/v1/model"))["model"]


@pytest.mark.system
def test_a_worker_that_is_started_again_serves_the_model_in_service(
    toy_bundle, synthetic_manifest, tmp_path
):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    newer = write_toy_bundle(tmp_path / "newer", synthetic_manifest, seed=1)
    old, new = open_bundle(bundle), open_bundle(newer)
    (temporary := tmp_path / "temporary").mkdir()

    with serving(bundle, env={"TMPDIR": str(temporary)}) as (server, client):
        shutil.copytree(newer, bundle, dirs_exist_ok=True)
        assert replace_worker(server, client) == old.model
        assert answer(client.post("/v1/model/reload"))["model"] == new.model

        # Its hashes are right, so only loading it shows what is wrong.
        write_bundle(bundle, new.metadata, new.calibration, {"scorer.onnx": b"no graph"})
        problem(client.post("/v1/model/reload"), 422, "bad_bundle")
        assert replace_worker(server, client) == new.model
        assert len(list(temporary.rglob("scorer.onnx"))) == 1
    assert not list(temporary.rglob("scorer.onnx"))


def test_a_reload_that_loses_a_calibration_is_refused_or_warns(toy_bundle, normals, tmp_path):
    def revision():
        return answer(post(client, encode(normals[0])))["revision"]

    old = open_bundle(shutil.copytree(toy_bundle, tmp_path / "bundle"))
    fewer = replace(old.calibration, sites={"synthetic-a": old.calibration.sites["synthetic-a"]})
    with serving(old.path) as (server, client):
        assert answer(client.post("/v1/model/reload?keep_sites=true"))["warning"] is None
        new = write_bundle(old.path, old.metadata, fewer, old.contents())
        refused = client.post("/v1/model/reload?keep_sites=true")
        assert "'synthetic-b'" in problem(refused, 409, "calibration_lost")
        assert revision() == old.revision

        reloaded = answer(client.post("/v1/model/reload"))
        assert (reloaded["lost_sites"], reloaded["model"]) == (["synthetic-b"], old.model)
        assert reloaded["warning"] in server.log()
        assert revision() == reloaded["revision"] == new.revision != old.revision
