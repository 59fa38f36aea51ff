"""Runs a real server as a child process, for the demo, the benchmarks and the tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pcir.errors import PcirError

Word = str | os.PathLike[str]
_START_SECONDS, _STOP_SECONDS = 120, 30
_WORKER_FLAGS = {"--multiprocessing-fork", "--worker-id"}  # Under uvicorn, and under BentoML.


class Server(NamedTuple):
    """A server that is running, with its supervisor's process."""

    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        """Read all that it has logged."""
        return self.log_file.read_text(errors="replace")

    def workers(self) -> list[psutil.Process]:
        """Find the worker processes. There are none if one of them dies while this looks."""
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if _WORKER_FLAGS.intersection(child.cmdline())]
        return []


def running_server(
    bundle: Word, *options: Word, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Server]:
    """Run `pcir serve BUNDLE OPTIONS` on a free loopback port, by default with temporary state."""
    return running_command([sys.executable, "-m", "pcir_cli", "serve", bundle, *options], env or {})


@contextmanager
def running_command(command: Sequence[Word], env: Mapping[str, str]) -> Iterator[Server]:
    """Run any server that takes `--host` and `--port`, and logs "Worker PID is ready"."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        env = {**os.environ, "PCIR_STATE": folder, **env}
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(server, port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise PcirError(f"The server did not start. Its log:\n{server.log().strip()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()  # Its workers then stop by themselves.
            process.wait()


def _is_ready(server: Server, port: int) -> bool:
    with socket.socket() as probe:
        are_warm = 0 < len(server.workers()) <= server.log().count(" is ready")
        return are_warm and probe.connect_ex(("127.0.0.1", port)) == 0
