"""Ray only ever starts in a network namespace that has nothing but loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models.batch.runs import read_record, run

pytestmark = pytest.mark.system

# Every Python process that Ray starts notes itself, and any other host that it tries to reach.
WATCH = """
import os, sys

def note(name, text):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        print(text, file=file)

def audit(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        note("hosts", (host, sys.orig_argv))

note("watched", sys.orig_argv)
sys.addaudithook(audit)
"""


def test_ray_gives_the_local_rows_and_stays_on_loopback(scorer, toy_bundle, manifest, tmp_path):
    """One cluster for all of on_ray.py's cases, since starting it is most of the cost."""
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    isolated += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        paths = os.pathsep.join(map(str, [tmp_path, Path(__file__).parents[3]]))
        subprocess.run(
            [
                *isolated,
                sys.executable,
                "-m",
                "tests.models.batch.on_ray",
                tmp_path,
                toy_bundle,
                manifest,
            ],
            env=os.environ | {"PYTHONPATH": paths, "TMPDIR": short},
            check=True,
            timeout=1800,
        )
    run(scorer, manifest, tmp_path / "mapped.csv", heatmaps=tmp_path / "local-maps")
    run(scorer, manifest, tmp_path / "plain.csv")

    assert (tmp_path / "grave").exists()
    assert (tmp_path / "died.csv").read_bytes() == (tmp_path / "mapped.csv").read_bytes()
    assert (
        read_record(tmp_path / "died.csv")["sites"] == read_record(tmp_path / "plain.csv")["sites"]
    )
    for picture in (tmp_path / "local-maps").iterdir():
        assert (tmp_path / "maps" / picture.name).read_bytes() == picture.read_bytes()
    assert (tmp_path / "resumed.csv").read_bytes() == (tmp_path / "plain.csv").read_bytes()
    assert read_record(tmp_path / "resumed.csv")["resumed"] >= 256
    assert "dashboard.py" in (tmp_path / "watched").read_text()  # It would ask for metadata.
    assert not (tmp_path / "hosts").exists(), (tmp_path / "hosts").read_text()
