"""Runs the programs that a deployment is made of."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.serving.calls import connect

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
START_SECONDS = 300


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command, port, probe, log_file, **options):
    """A client of a program that answers at `probe`. Leaving stops it and all that it started."""
    with log_file.open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
    try:
        with connect(f"http://127.0.0.1:{port}") as client:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(client, probe):
                assert process.poll() is None, log_file.read_text()
                assert time.monotonic() < deadline, log_file.read_text()
                time.sleep(0.2)
            yield client
    finally:
        _stop(process)


def _answers(client, probe):
    with suppress(httpx.TransportError):
        return client.get(probe).is_success
    return False


def _stop(process):
    if process.poll() is None:
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
