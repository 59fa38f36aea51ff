"""The service as a BentoML user meets it: its client and its model store."""

import os
import subprocess
import sys

import pytest

from pcir.bundle import open_bundle, write_bundle
from pcir_serving.service import bentoml  # With its usage reports off.
from tests import commands
from tests.serving.calls import (
    answer,
    base64_of,
    drift,
    encode,
    in_thread,
    metric,
    problem,
    serving,
)
from tests.toy import write_toy_bundle

KEY = "a-key"
STORE = "import sys, pcir_serving; print(*map(pcir_serving.store, sys.argv[1:]))"


def test_bentomls_client_meets_the_same_keys_and_limits(toy_bundle, scorer, normals):
    images = [base64_of(encode(patch)) for patch in normals[:3]]
    limits = {"max_request_patches": 4, "max_request_mib": 0.1}
    with in_thread(toy_bundle, api_keys=f"{KEY} role=score,admin", **limits) as (server, client):
        problem(client.post("/score", json={"images": images}), 401, "unauthorized")
        with bentoml.SyncHTTPClient(server.url, token=KEY) as bento:
            body = bento.score(images=[*images, f"{server.url}/"], site="Bento", slide="s-17")
            with pytest.raises(bentoml.exceptions.BentoMLException, match="too_many_patches"):
                bento.score(images=images * 2)
        client.headers["Authorization"] = "Bearer admin"
        expected = [result.score for result in scorer.score(normals[:3])]
        assert [result["score"] for result in body["results"]] == pytest.approx([*expected, None])
        assert (body["revision"], body["drift"]["site"]) == (scorer.bundle.revision, "bento")
        assert drift(client, "bento")["patches"] == 3
        assert metric(client, "pcir_patches_total", site="bento") == 4
        assert metric(client, "pcir_requests_total", route="/score", code="200") == 1
        assert metric(client, "pcir_requests_total", route="/") == 0

        problem(client.post("/score", json={"images": images * 9}), 413, "too_many_bytes")
        problem(client.post("/score", json={"images": "s-17"}), 422, "invalid_parameter")
        pickled = {"Content-Type": "application/vnd.bentoml+pickle"}
        problem(client.post("/score", content=b"\x80", headers=pickled), 400, "malformed_body")
        assert metric(client, "pcir_queue_bytes") == 0
        assert "s-17" not in server.log()


@pytest.mark.system
def test_tags_and_revisions_of_the_store(toy_bundle, synthetic_manifest, tmp_path, monkeypatch):
    def store(*bundles):
        return subprocess.check_output([sys.executable, "-c", STORE, *bundles], text=True).split()

    def reload(**query):
        return answer(client.post("/v1/model/reload", params=query))["revision"]

    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "home"))
    old = open_bundle(toy_bundle)
    new = open_bundle(write_toy_bundle(tmp_path / "newer", synthetic_manifest, seed=1))
    assert store(old.path, new.path) == [f"pcir:{old.revision}", f"pcir:{new.revision}"]
    with serving("pcir:latest") as (_, client):
        assert answer(client.get("/v1/model"))["revision"] == new.revision
        assert reload(to=old.revision) == old.revision
        assert reload(to=f"pcir:{new.revision}") == new.revision
        refused = client.post("/v1/model/reload?to=pcir:absent")
        assert "no such model in BentoML's store" in problem(refused, 422, "bad_bundle")
        store(old.path)  # Storing an earlier bundle again makes it the latest.
        assert reload() == old.revision
    assert new.model[:12] in commands.pcir("inspect", new.revision).stdout

    contents = old.contents() | {"scorer.engine": b"an engine"}
    fuller = write_bundle(tmp_path / "fuller", old.metadata, old.calibration, contents)
    assert "scorer.engine" in commands.pcir("store", fuller.path, status=2).stderr


def test_importing_the_service_reads_no_setting_and_writes_no_file(tmp_path):
    env = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PCIR_PORT": "not a port"}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    subprocess.run([sys.executable, "-c", "import pcir_serving.service"], env=env, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
