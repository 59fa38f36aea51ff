"""The distribution, installed afresh and used outside the checkout."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.toy import SIDE

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]
SERVE_ONE = """
import sys, httpx
from pcir_cli.local_server import running_server
with running_server(sys.argv[1]) as server, open(sys.argv[2], "rb") as patch:
    print(httpx.post(server.url + "/v1/score", content=patch.read(), trust_env=False).text)
"""


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def install(folder, *requirement):
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    pins = ROOT / "constraints.txt"
    run(*UV, "pip", "install", "--python", "venv", "-c", pins, *requirement, cwd=folder)


def test_a_git_url_with_only_cpu_scores_and_serves(toy_bundle, synthetic_manifest, tmp_path):
    install(tmp_path, f"pcir[cpu] @ git+file://localhost{ROOT}")
    assert "torch" not in run(*UV, "pip", "list", "--python", "venv", cwd=tmp_path).stdout

    for command in (["score", "--out", "s.parquet"], ["evaluate"]):
        done = run("venv/bin/pcir", *command, toy_bundle, synthetic_manifest, cwd=tmp_path)
        assert "synthetic-b" in done.stdout
    calibrate = ["calibrate", toy_bundle, synthetic_manifest, "--site", "synthetic-a", "--out", "b"]
    run("venv/bin/pcir", *calibrate, cwd=tmp_path)
    patch = next(synthetic_manifest.parent.rglob("*.png"))
    reply = run("venv/bin/python", "-c", SERVE_ONE, "b", patch, cwd=tmp_path).stdout
    assert json.loads(reply)["results"][0]["status"] == "ok"

    refusal = run("venv/bin/pcir", "train", "x", "--out", "y", cwd=tmp_path, status=1).stderr
    assert 'pip install ".[train]"' in refusal
    assert len(refusal.splitlines()) == 1


def test_a_wheel_trains(wheel, synthetic_manifest, tmp_path):
    install(tmp_path, "--no-deps", wheel)
    # Gigabytes of dependencies are lent. Their folder's own .pth, to the checkout, is not read.
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (packages / "lent.pth").write_text(site.getsitepackages()[0])
    where = run("venv/bin/python", "-c", "import pcir; print(pcir.__file__)", cwd=tmp_path).stdout
    assert Path(where.strip()).is_relative_to(packages)

    run("venv/bin/pcir", "train", synthetic_manifest, "--out", "model", cwd=tmp_path)
    described = json.loads(run("venv/bin/pcir", "inspect", "model", "--json", cwd=tmp_path).stdout)
    assert (described["detector"], described["input_size"]) == ("dense-knn", SIDE)
