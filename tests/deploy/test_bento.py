import os
import shutil
import sys
from pathlib import Path

import pytest

import pcir
from tests.deploy.programs import DEPLOY, ROOT, free_port, listening, run
from tests.serving.calls import answer, post

pytestmark = pytest.mark.system


def test_a_bento_carries_the_bundle_and_serves_it(toy_bundle, synthetic_manifest, tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "BENTOML_HOME": str(tmp_path / "home"),
        "BENTOML_DO_NOT_TRACK": "True",
        "PCIR_STATE": str(tmp_path / "state"),
        "PCIR_WORKERS": "1",
    }
    options = {"cwd": tmp_path, "env": environment}
    shutil.copytree(toy_bundle, tmp_path / "my model")
    run(DEPLOY / "bento/build.sh", "my model", "--version", "one", **options)
    shutil.rmtree(tmp_path / "my model")

    bento = tmp_path / "home/bentos/pcir/one"
    required = (bento / "env/python/requirements.txt").read_text().split()
    (wheel,) = bento.glob("src/wheels/pcir-*.whl")
    assert f"./wheels/{wheel.name}" in required
    (runtime,) = [line for line in required if line.startswith(("onnxruntime", "torch"))]
    assert runtime in (ROOT / "constraints.txt").read_text().split()

    port, patch = free_port(), next(synthetic_manifest.parent.rglob("*.png"))
    serve = ["bentoml", "serve", "pcir:one", "--host", "127.0.0.1", "--port", str(port)]
    with listening(serve, port, "/readyz", tmp_path / "log", **options) as client:
        scored = answer(post(client, patch.read_bytes()))
    scorer = pcir.load(toy_bundle)
    assert scored["model"] == scorer.bundle.model
    assert scored["results"][0]["score"] == pytest.approx(scorer.score([patch])[0].score)
