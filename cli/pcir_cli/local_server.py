"""Runs a real server as a child process, for the demo, the benchmarks and the tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from pcir.errors import PcirError

_STOP_SECONDS = 30
_WORKER_FLAGS = {"--multiprocessing-fork", "--worker-id"}  # Under uvicorn, and under BentoML.


@dataclass(frozen=True)
class Server:
    """A server that is running, with its supervisor's process."""

    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        """Read all that it has logged."""
        return self.log_file.read_text(errors="replace")

    def workers(self) -> list[psutil.Process]:
        """Find the worker processes that are alive."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    if _WORKER_FLAGS.intersection(child.cmdline()):
                        found.append(child)
        return found


@contextmanager
def running_server(
    bundle: str | os.PathLike[str],
    *options: str | os.PathLike[str],
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
) -> Iterator[Server]:
    """Run `pcir serve BUNDLE OPTIONS` on a free loopback port, and wait until it is ready.

    Its state is temporary, unless `options` or `env` name another. Leaving sends SIGTERM and waits.

    Raises:
        PcirError: With the server's log, if it stops or is not ready within `timeout` seconds.
    """
    given = " ".join(map(str, [*options, *(env or {})]))
    scheme = "https" if "--tls-cert" in given or "PCIR_TLS_CERT" in given else "http"
    command = [sys.executable, "-m", "pcir_cli", "serve", bundle, *options]
    with running_command(command, env or {}, scheme=scheme, timeout=timeout) as server:
        yield server


@contextmanager
def running_command(
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    *,
    scheme: str = "http",
    timeout: float = 120,
) -> Iterator[Server]:
    """Run any server that takes `--host` and `--port`, and logs "Worker PID is ready"."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="pcir-launch-") as folder:
        log_file = Path(folder, "server.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env={**os.environ, "PCIR_STATE": folder, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        server = Server(f"{scheme}://127.0.0.1:{port}", process, log_file)
        try:
            _wait_until_ready(server, timeout)
            yield server
        finally:
            _stop(server)


def _wait_until_ready(server: Server, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    # Without trust_env, a proxy named in the environment is not asked for a loopback address.
    # The probe sends nothing, so it need not know the certificate.
    with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get("/readyz").is_success and _all_workers_ready(server):
                    return
            time.sleep(0.1)
    raise PcirError(f"The server did not start. Its log:\n{server.log().strip()}")


def _all_workers_ready(server: Server) -> bool:
    """/readyz speaks only for the worker that answered it."""
    log = server.log()
    return all(f"Worker {worker.pid} is ready" in log for worker in server.workers())


def _stop(server: Server) -> None:
    workers = server.workers()
    server.process.terminate()
    try:
        server.process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.process.kill()
        server.process.wait()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
