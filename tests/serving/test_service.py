"""The service as a BentoML user meets it: its client, its model store, and plain ASGI."""

import os
import subprocess
import sys

import pytest

import pcir
from pcir.bundle import write_bundle
from pcir_serving.service import bentoml  # With its usage reports off.
from tests.serving.calls import answer, base64_of, drift, encode, metric, problem, serving
from tests.toy import write_toy_bundle

KEY = "a-key"


def test_bentomls_client_and_store(toy_bundle, synthetic_manifest, scorer, normals, tmp_path):
    def store(bundle):
        command = [sys.executable, "-m", "pcir_cli", "store", bundle]
        return subprocess.check_output(command, env=os.environ | env, text=True).strip()

    env = {"BENTOML_HOME": str(tmp_path / "home"), "PCIR_API_KEYS": KEY}
    assert store(toy_bundle) == f"pcir:{scorer.bundle.revision}"
    images = [base64_of(encode(patch)) for patch in normals[:3]]
    limits = "--max-request-patches=4", "--max-request-mib=0.1"
    with serving("pcir:latest", *limits, env=env) as (server, client):
        problem(client.post("/score", json={"images": images}), 401, "unauthorized")
        client.headers["Authorization"] = f"Bearer {KEY}"
        with bentoml.SyncHTTPClient(server.url, token=KEY) as bento:
            body = bento.score(images=[*images, f"{server.url}/"], site="Bento", slide="s-17")
            with pytest.raises(bentoml.exceptions.BentoMLException, match="too_many_patches"):
                bento.score(images=images * 2)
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

        newer = store(write_toy_bundle(tmp_path / "newer", synthetic_manifest, seed=1))
        assert f"pcir:{answer(client.post('/v1/model/reload'))['revision']}" == newer


def test_a_stored_revision_does_not_stand_in_for_a_bundle_with_more_files(scorer, tmp_path):
    def store(bundle):
        command = [sys.executable, "-m", "pcir_cli", "store", bundle.path]
        env = os.environ | {"BENTOML_HOME": str(tmp_path / "home")}
        return subprocess.run(command, env=env, text=True, capture_output=True, check=False)

    plain = scorer.bundle
    contents = plain.contents() | {"scorer.engine": b"an engine"}
    fuller = write_bundle(tmp_path / "fuller", plain.metadata, plain.calibration, contents)
    assert store(plain).stdout.strip() == f"pcir:{fuller.revision}"
    refused = store(fuller)
    assert refused.returncode == 2
    assert "scorer.engine" in refused.stderr


def test_an_unknown_tag_stops_the_start(tmp_path):
    with (
        pytest.raises(pcir.PcirError, match="no such model in BentoML's store"),
        serving("pcir:absent", env={"BENTOML_HOME": str(tmp_path)}),
    ):
        pass


def test_importing_the_service_reads_no_setting_and_writes_no_file(tmp_path):
    env = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PCIR_PORT": "not a port"}
    subprocess.run([sys.executable, "-c", "import pcir_serving.service"], env=env, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
