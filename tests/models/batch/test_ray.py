"""Ray only ever starts in a network namespace that has no link to any other network."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import pcir
from tests.models.batch.on_nodes import DEADLY
from tests.models.batch.runs import read_record, read_rows, run
from tests.models.slides.pyramids import tissue, write_pyramid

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


def run_isolated(folder, module, *arguments):
    (folder / "sitecustomize.py").write_text(WATCH + DEADLY)
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    isolated += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    paths = [folder, Path(__file__).parents[3], *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        subprocess.run(
            [*isolated, sys.executable, "-m", f"tests.models.batch.{module}", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": short},
            check=True,
            timeout=1800,
        )
    assert "dashboard.py" in (folder / "watched").read_text()  # It would ask for metadata.
    return (folder / "hosts").read_text().splitlines() if (folder / "hosts").exists() else []


def test_ray_gives_the_local_rows_and_stays_on_loopback(scorer, toy_bundle, manifest, tmp_path):
    """One cluster for all of on_ray.py's cases, since starting it is most of the cost."""
    assert not run_isolated(tmp_path, "on_ray", tmp_path, toy_bundle, manifest)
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


def test_three_nodes_give_the_local_results_though_workers_die(
    scorer, toy_bundle, manifest, tmp_path
):
    (slides := tmp_path / "slides").mkdir()
    for number in range(6):
        write_pyramid(slides / f"{number}.tiff", (400, 300), {(96, 48): tissue(4, 6, seed=number)})
    hosts = run_isolated(tmp_path, "on_nodes", "network", tmp_path, toy_bundle, manifest, slides)
    run(scorer, manifest, tmp_path / "local.csv")
    local = pcir.score_slides(scorer, slides, tmp_path / "local", model_mpp=1)

    assert [line for line in hosts if not line.startswith(("('10.77.0.", "('0.0.0.0'"))] == []
    assert all((tmp_path / grave).exists() for grave in ("grave-png", "grave-tiff"))
    assert (tmp_path / "nodes.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()
    records = [read_record(tmp_path / name) for name in ("nodes.csv", "local.csv")]
    assert records[0]["sites"] == records[1]["sites"]
    worklists = [read_rows(tmp_path / name / "worklist.csv") for name in ("nodes", "local")]
    for on_nodes, here in zip(*worklists, strict=True):
        assert on_nodes | {"scored_at": None} == here | {"scored_at": None}
    assert [entry.tiles for entry in local.entries] == [24] * 6
    for entry in local.entries:
        tables = [tmp_path / name / entry.folder / "tiles.csv" for name in ("nodes", "local")]
        assert tables[0].read_bytes() == tables[1].read_bytes()
