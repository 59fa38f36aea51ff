"""Runs the peer under `bentoml serve`, on loopback and with its usage reports off."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pcir_cli.local_server import Server, running_command


class Setup(NamedTuple):
    """One way to configure the peer."""

    workers: int
    threads: int
    batch: int
    spin: bool = False

    def __str__(self) -> str:
        return f"{self.workers}×{self.threads}, batch {self.batch}{', spinning' * self.spin}"


def setups(cores: int) -> list[Setup]:
    """List what its owner would try. The third is what ONNX Runtime does unless told otherwise."""
    return [
        Setup(cores, 1, 4),
        Setup(cores, 1, 16),
        Setup(1, cores, 16, spin=True),
        Setup(1, cores, 8),
    ]


@contextmanager
def running_peer(model: Path, setup: Setup) -> Iterator[Server]:
    """Serve the peer's model on a free loopback port."""
    command = [sys.executable, "-m", "bentoml", "serve", "peer.service:Peer"]
    command += ["--working-dir", str(Path(__file__).parents[1])]
    with tempfile.TemporaryDirectory(prefix="peer-") as home:
        env = {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": home}
        env |= {"PEER_MODEL": str(model.absolute()), "PEER_SETUP": json.dumps(setup._asdict())}
        with running_command(command, env) as server:
            yield server
