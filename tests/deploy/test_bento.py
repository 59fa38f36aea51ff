import base64
import os
import shutil
import sys
from pathlib import Path

import pytest

import pcir
from tests.deploy.programs import ROOT, free_port, listening, run
from tests.serving.calls import answer, post
from tests.toy import write_toy_bundle

pytestmark = pytest.mark.system


def test_a_bento_is_built_from_the_model_store_and_keeps_to_its_model(
    toy_bundle, synthetic_manifest, tmp_path
):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "BENTOML_HOME": str(tmp_path / "home"),
        "BENTOML_DO_NOT_TRACK": "True",
        "PCIR_STATE": str(tmp_path / "state"),
    }
    options = {"cwd": tmp_path, "env": environment}
    shutil.copytree(toy_bundle, tmp_path / "my model")
    run("pcir", "store", "my model", **options)
    shutil.rmtree(tmp_path / "my model")
    build = ["bentoml", "build", "-f", "deploy/bento/bentofile.yaml", "--version", "one"]
    run(*build, cwd=ROOT, env=environment)
    run("pcir", "store", write_toy_bundle(tmp_path / "later", synthetic_manifest, 1), **options)

    bento = tmp_path / "home/bentos/pcir/one"
    required = (bento / "env/python/requirements.txt").read_text().split()
    assert "./" in required
    assert (bento / "src/serving/pcir_serving/service.py").exists()
    (runtime,) = [line for line in required if line.startswith(("onnxruntime", "torch"))]
    assert runtime in (ROOT / "constraints.txt").read_text().split()

    port, patch = free_port(), next(synthetic_manifest.parent.rglob("*.png"))
    serve = ["bentoml", "serve", "pcir:one", "--host", "127.0.0.1", "--port", str(port)]
    with listening(serve, port, "/healthz", tmp_path / "log", **options) as client:
        scored = answer(post(client, patch.read_bytes()))
        images = [base64.b64encode(patch.read_bytes()).decode()]
        assert (
            answer(client.post("/score", json={"images": images}))["results"] == scored["results"]
        )
    scorer = pcir.load(toy_bundle)
    assert scored["revision"] == scorer.bundle.revision
    assert scored["results"][0]["score"] == pytest.approx(scorer.score([patch])[0].score)
