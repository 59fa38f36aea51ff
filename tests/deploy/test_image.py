"""The Dockerfile, as far as it can be tried without a container engine."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from pcir_serving.settings import Settings
from tests.deploy.dockerfile import Image, last, steps, variables
from tests.deploy.programs import ROOT, free_port, listening, run
from tests.serving.calls import answer, post, problem

pytestmark = pytest.mark.system

SERVERS = ["cpu", "cuda", "tensorrt"]


def test_the_cpu_targets_commands_install_and_serve(toy_bundle, synthetic_manifest, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(Path(sys.executable).resolve())
    outside = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PCIR_"))}
    uv_cache = run(sys.executable, "-m", "uv", "cache", "dir").strip()
    outside |= {"PATH": f"{tmp_path}/bin{os.pathsep}{os.defpath}", "UV_CACHE_DIR": uv_cache}
    image = Image("cpu", tmp_path / "root", outside)

    port = free_port()
    given = {"PCIR_HOST": "127.0.0.1", "PCIR_PORT": str(port), "PCIR_API_KEYS": "key"}
    inside = {"cwd": image.folder, "env": image.environment | given | {"PCIR_WORKERS": "1"}}
    packages = run("pip", "freeze", **inside)
    assert "psycopg" in packages
    assert "torch" not in packages

    shutil.copytree(toy_bundle, image.environment["PCIR_BUNDLE"])
    patch = next(synthetic_manifest.parent.rglob("*.png")).read_bytes()
    start, health_check = image.command("ENTRYPOINT", "CMD"), image.command("HEALTHCHECK")
    with listening(start, port, "/readyz", tmp_path / "log", **inside) as client:
        run(*health_check, **inside)
        assert client.get("/console/main.js").is_success
        problem(post(client, patch), 401, "unauthorized")
        scored = answer(post(client, patch, {"Authorization": "Bearer key"}))
        assert scored["results"][0]["status"] == "ok"
    assert subprocess.run(health_check, capture_output=True, **inside).returncode == 1


@pytest.mark.parametrize("target", [*SERVERS, "train"])
def test_each_target_is_not_root_and_installs_extras_that_exist(target):
    assert int(last(target, "USER").partition(":")[0]) > 0
    assert last(target, "COPY").startswith(f"--from=install-{target} ")
    install = steps(f"install-{target}")[-1][1]
    extras = set(re.search(r'"\.\[(.*?)\]"', install)[1].split(","))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras <= project["optional-dependencies"].keys()
    assert extras >= {"s3", "slides"}
    assert len(extras & {"cpu", "gpu"}) == 1


@pytest.mark.parametrize("target", SERVERS)
def test_each_servers_user_can_read_its_files_whatever_the_clones_umask(target):
    copies = [argument for keyword, argument in steps(target) if keyword == "COPY"]
    assert all(copy.startswith(("--from=", "--chmod=644 ")) for copy in copies)


@pytest.mark.parametrize("target", SERVERS)
def test_each_server_sets_real_settings_and_leaves_the_need_for_a_key(target):
    names = {name[5:].lower() for name in variables(target) if name.startswith("PCIR_")}
    assert names <= vars(Settings()).keys() - {"allow_unauthenticated", "api_keys"}
