"""Starting, stopping, several workers, and a store that fails."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from pcir import InputError, PcirError
from pcir_serving import preflight
from pcir_serving.scratch import VARIABLE, scratch_folder
from pcir_serving.settings import Settings
from pcir_serving.state.store import FILE
from tests.serving.calls import (
    PATIENCE,
    answer,
    begun_upload,
    drift,
    encode,
    eventually,
    in_thread,
    metric,
    npy,
    post,
    problem,
    serving,
    status_from,
)

SERVE = [sys.executable, "-m", "pcir_cli", "serve"]


def only_through(worker, others, call):
    """While the others are suspended, this worker takes every connection."""
    others = [other for other in others if other != worker]
    for other in others:
        other.suspend()
    try:
        return call()
    finally:
        for other in others:
            other.resume()


def is_listening(client):
    with socket.socket() as probe:
        return probe.connect_ex((client.base_url.host, client.base_url.port)) == 0


@pytest.mark.system
def test_two_workers_agree_and_outlive_the_death_of_one(toy_bundle, normals):
    def send_fifty():
        for start in range(0, 50, 10):
            answer(post(client, npy(np.stack(normals[start : start + 10])), site="a"))
        drift(client, "a")  # Flushes, so that this worker is not suspended with the write lock.

    def scrape():
        counted = metric(client, "pcir_patches_total", site="a", status="ok")
        signal = metric(client, "pcir_drift_signal", site="a", signal="features")
        return counted, drift(client, "a")["patches"], signal

    with serving(toy_bundle, "--workers=2") as (server, client):
        workers = server.workers()
        assert len(workers) == metric(client, "pcir_workers") == 2
        for worker in workers:
            only_through(worker, workers, send_fifty)
        first, second = (only_through(worker, workers, scrape) for worker in workers)
        assert first == second
        assert first[:2] == (100, 100)

        def begin_upload_and_die():
            with begun_upload(client, bytes(500), 1000):
                eventually(lambda: metric(client, "pcir_queue_bytes") == 500)
                workers[0].kill()

        only_through(workers[0], workers, begin_upload_and_die)
        eventually(lambda: workers[0] not in server.workers())
        eventually(lambda: metric(client, "pcir_queue_bytes") == 0)
        assert scrape() == first
        eventually(lambda: len(server.workers()) == metric(client, "pcir_workers") == 2)
        assert scrape() == first


@pytest.mark.system
def test_sigterm_answers_what_it_accepted_and_drift_survives(toy_bundle, normals, tmp_path):
    image = encode(normals[0])
    with serving(toy_bundle, "--state", tmp_path) as (server, client):
        for _ in range(5):
            answer(post(client, image, site="a"))
        with begun_upload(client, image[:100], len(image), site="a") as connection:
            eventually(lambda: metric(client, "pcir_queue_bytes") == 100)
            answer(post(client, image, site="a"))
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(0.3)
            connection.sendall(image[100:])
            assert status_from(connection) == 200
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()

    with serving(toy_bundle, env={"PCIR_STATE": str(tmp_path)}) as (server, client):
        assert drift(client, "a")["patches"] == 7
        environment = server.workers()[0].environ()
        server.process.kill()
        eventually(lambda: not is_listening(client))

    with scratch_folder() as first, scratch_folder():  # As two starts do.
        assert not Path(environment[VARIABLE]).exists()
        assert first.exists()


def test_a_start_leaves_a_users_folder_of_a_like_name_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: False)  # As where there is no /dev/shm.
    (state := tmp_path / "pcir-workers-state").mkdir()
    with scratch_folder() as folder:
        assert folder.parent == tmp_path
    assert list(tmp_path.iterdir()) == [state]


def test_scoring_goes_on_while_the_store_is_locked(toy_bundle, normals, tmp_path):
    image = encode(normals[0])
    with in_thread(toy_bundle, state=tmp_path) as (_, client):
        with closing(sqlite3.connect(tmp_path / FILE)) as database:
            database.execute("BEGIN EXCLUSIVE")
            with ThreadPoolExecutor(4) as pool:
                bodies = list(pool.map(lambda _: answer(post(client, image, site="a")), range(8)))
            assert {body["results"][0]["status"] for body in bodies} == {"ok"}
            assert {body["drift"]["state"] for body in bodies} == {"unavailable"}
            assert drift(client, "a")["state"] == "unavailable"
            problem(client.get("/v1/drift"), 503, "state_unavailable")
            assert metric(client, "pcir_state_up") == 0
            assert client.get("/readyz").status_code == 200
        eventually(lambda: drift(client, "a")["patches"] == 8)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"--port={probe.getsockname()[1]}"


@pytest.mark.system
def test_sigterm_is_not_lost_while_workers_are_being_spawned(toy_bundle, tmp_path, free_port):
    command = [*SERVE, toy_bundle, "--state", tmp_path, "--workers=2", free_port]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Starting on" in line for line in process.stderr)
            eventually(process.children)
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            if process.is_running():
                process.kill()


def test_a_busy_port_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(PcirError, match=f"Port {port} is in use") as raised:
            preflight.free_address(Settings(port=port))
    assert raised.value.exit_status == 1


def test_a_damaged_bundle_stops_the_command(toy_bundle, tmp_path, free_port):
    bundle = shutil.copytree(toy_bundle, tmp_path / "bundle")
    (bundle / "scorer.onnx").write_bytes(b"")
    command = [*SERVE, bundle, "--state", tmp_path, free_port]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 2
    assert "is damaged" in line


def test_a_damaged_state_stops_the_start(toy_bundle, tmp_path):
    (tmp_path / FILE).write_text("This is no database, whatever its name says.")
    with pytest.raises(InputError, match="not a database"):
        preflight.check(Settings(bundle=str(toy_bundle), state=str(tmp_path)))


def test_an_absent_runtime_stops_the_start(toy_bundle, tmp_path):
    with pytest.raises(PcirError, match=r"(?i)tensorrt"):
        preflight.check(Settings(bundle=str(toy_bundle), state=str(tmp_path), runtime="tensorrt"))


def test_a_bad_setting_is_named_as_option_and_variable(monkeypatch):
    monkeypatch.setenv("PCIR_MAX_SITES", "0")
    with pytest.raises(InputError, match=r"--max-sites \(PCIR_MAX_SITES\) is 0"):
        Settings.of()
