"""The `pcir` command and its server, started as a user starts them."""

import io
import logging
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import httpx

PCIR = Path(sys.executable).with_name("pcir")


class Finished(NamedTuple):
    stdout: str
    stderr: str


def run(*arguments, status=0):
    """Run `pcir` through its entry point, in this process to save the time of importing."""
    (command,) = entry_points(group="console_scripts", name="pcir")
    stdout, stderr, found = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["pcir", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        _loggers_restored(),
    ):
        try:
            command.load()()
        except SystemExit as stop:
            found = stop.code or 0
    assert found == status, stderr.getvalue()
    return Finished(stdout.getvalue(), stderr.getvalue())


@contextmanager
def _loggers_restored():
    loggers = [logging.getLogger(name) for name in ("pcir", "pcir_training", "pcir_cli")]
    before = [(list(logger.handlers), logger.propagate, logger.level) for logger in loggers]
    try:
        yield
    finally:
        for logger, (handlers, propagate, level) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(log, *arguments, port=None, environment=None, scheme="http", **client_options):
    """Run `pcir serve` on a free loopback port, and yield an HTTP client for it."""
    port = port or free_port()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PCIR_")}
    with log.open("w") as output:
        server = subprocess.Popen(
            [PCIR, "serve", *map(str, arguments)],
            env=inherited | {"PCIR_PORT": str(port), "PCIR_WORKERS": "1"} | (environment or {}),
            stdout=output,
            stderr=output,
        )
    url = f"{scheme}://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False, **client_options) as http:

            def is_ready():
                assert server.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    return http.get("/readyz").is_success

            eventually(is_ready)
            yield http
    finally:
        server.terminate()
        server.wait(150)


def eventually(condition, seconds=180):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s: {condition}"
        time.sleep(0.1)
    return found


def finished_job(http, job):
    def ended():
        found = http.get(f"/v1/jobs/{job['id']}").json()
        return found["state"] not in ("queued", "running") and found

    return eventually(ended)
