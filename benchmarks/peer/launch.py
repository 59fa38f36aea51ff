"""Runs the peer under `bentoml serve`, on loopback and with its usage reports off."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pcir_cli.local_server import Server, _stop, _wait_until_ready


class Setup(NamedTuple):
    workers: int
    threads: int
    batch: int
    spin: bool = False

    def __str__(self) -> str:
        return f"{self.workers}×{self.threads}, batch {self.batch}{', spinning' * self.spin}"


def setups(cores: int) -> list[Setup]:
    """What its owner would try. The third is what ONNX Runtime does unless told otherwise."""
    return [
        Setup(cores, 1, 4),
        Setup(cores, 1, 16),
        Setup(1, cores, 16, spin=True),
        Setup(1, cores, 8),
    ]


@contextmanager
def running_peer(model: Path, setup: Setup) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "bentoml", "serve", "peer.service:Peer"]
    with tempfile.TemporaryDirectory(prefix="peer-") as home:
        log_file = Path(home, "server.log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                cwd=Path(__file__).parents[1],
                env=os.environ
                | {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": home}
                | {"PEER_MODEL": str(model.absolute()), "PEER_SETUP": json.dumps(setup._asdict())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        server = Server(f"http://127.0.0.1:{port}", process, log_file)
        try:
            _wait_until_ready(server, timeout=120)
            yield server
        finally:
            _stop(server)
