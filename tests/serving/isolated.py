"""What test_isolation.py runs in new namespaces. Its arguments: SCENARIO BUNDLE DATA FOLDER."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx

from pcir.data import open_data
from tests.commands import pcir
from tests.serving.calls import (
    PATIENCE,
    answer,
    connect,
    drift,
    eventually,
    metric,
    post,
    problem,
    rows_of,
    serving,
    submit,
    zipped,
)


def serve_and_score(bundle, manifest, folder, image):
    pcir("score", bundle, manifest, "--out", folder / "scores.csv")
    with serving(bundle) as (server, client):
        answer(post(client, image))
        assert len(rows_of(client, submit(client, zipped({"a.png": image})))) == 1
        answer(client.post("/v1/model/reload"))
        for path in ("/", "/metrics", "/openapi.json"):
            assert client.get(path).status_code == 200
        listening = subprocess.check_output(["ss", "-Hltun"], text=True).splitlines()
        assert [line.split()[4] for line in listening] == [server.url.removeprefix("http://")]


def full_disk(bundle, manifest, folder, image):
    """The state, the log, the audit log and the metrics' files are all on it."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", folder], check=True)
    subprocess.run(["mount", "--bind", folder, "/dev/shm"], check=True)
    tempfile.tempdir = str(folder)
    with serving(bundle, "--audit-log", folder / "audit") as (server, client):
        [worker] = server.workers()
        answer(post(client, image, site="before"))
        with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

        bodies = [answer(post(client, image, site=f"site-{n}")) for n in range(100)]
        assert {body["results"][0]["status"] for body in bodies} == {"ok"}
        assert bodies[-1]["drift"]["state"] == "unavailable"
        assert metric(client, "pcir_patches_total") == 101
        dropped = metric(client, "pcir_audit_dropped_total")
        assert dropped > 0
        problem(client.post("/v1/jobs", content=zipped({"a.png": image})), 507, "no_room")
        assert server.workers() == [worker]
        worker.kill()
        eventually(lambda: server.workers() not in ([], [worker]))
        answer(post(client, image, site="revived"))

        (folder / "filler").unlink()
        eventually(lambda: drift(client, "revived")["patches"] == 1)
        answer(post(client, image, site="after"))
        assert json.loads((folder / "audit").read_text().splitlines()[-1])["site"] == "after"
        assert len(rows_of(client, submit(client, zipped({"a.png": image})))) == 1


def open_address(bundle, manifest, folder, image):
    """The second address is this namespace's own, and nothing outside can reach it."""
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    refused = pcir("serve", bundle, "--host=0.0.0.0", "--state", folder, status=2)
    assert "PCIR_API_KEYS" in refused.stderr

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return near.get("/readyz").is_success

    command = [sys.executable, "-m", "bentoml", "serve", "pcir_serving.service:Pcir"]
    env = {"PCIR_BUNDLE": bundle, "PCIR_STATE": folder, "BENTOML_HOME": folder}
    env |= {**os.environ, "BENTOML_DO_NOT_TRACK": "True"}
    process = subprocess.Popen([*command, "--host=0.0.0.0"], env=env, cwd=folder)
    try:
        with connect("http://127.0.0.1:3000") as near, connect("http://192.0.2.1:3000") as far:
            eventually(is_ready)
            answer(post(near, image))
            problem(post(far, image, {"X-Forwarded-For": "127.0.0.1"}), 403, "forbidden")
            assert far.get("/readyz").is_success
    finally:
        process.terminate()
        process.wait(PATIENCE)


if __name__ == "__main__":
    scenario, bundle, manifest, folder = sys.argv[1:]
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    image = Path(next(iter(open_data(manifest))).image).read_bytes()
    globals()[scenario](bundle, manifest, Path(folder), image)
