"""What test_ray.py runs inside a network namespace: python -m tests.models.batch.on_ray"""

import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import pcir
from pcir.batch import score_dataset
from pcir.batch.ray import connect
from pcir.data import Dataset, Row, open_data
from tests.models.batch.runs import command, interrupt


@dataclass(frozen=True)
class Deadly:
    """An image that kills the first process to read it."""

    image: str
    grave: Path

    def fingerprint(self):
        return self.image

    def read(self):
        if not self.grave.exists():
            self.grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Path(self.image).read_bytes()


@dataclass(frozen=True)
class OnlyOnTheDriver:
    driver: int

    def fingerprint(self):
        return "present" if os.getpid() == self.driver else "absent"

    def read(self):
        raise FileNotFoundError


def main(folder, bundle, manifest):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    scorer = pcir.load(bundle, runtime="cpu", threads=1)
    rows = list(open_data(manifest))
    rows[400] = replace(rows[400], image=Deadly(rows[400].image, folder / "grave"))
    with connect("local", "auto") as cluster:
        deadly = Dataset("", lambda: iter(rows))
        score_dataset(
            scorer, deadly, folder / "died.csv", heatmaps=folder / "maps", cluster=cluster
        )

        unseen = Dataset("", lambda: iter([Row("a.png", OnlyOnTheDriver(os.getpid()))]))
        with pytest.raises(pcir.PcirError, match="every node needs DATA at the same path"):
            score_dataset(scorer, unseen, folder / "unseen.csv", cluster=cluster)

        import ray

        out = folder / "resumed.csv"
        interrupt(scorer, manifest, out, after=256, cluster=cluster)
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        [token] = Path(os.environ["TMPDIR"]).glob("*/.ray/auth_token")
        arguments = command(bundle, manifest, "--out", out, "--ray", address)
        subprocess.run(arguments, env=os.environ | {"RAY_AUTH_TOKEN_PATH": str(token)}, check=True)


if __name__ == "__main__":
    from tests.models.batch import on_ray  # So that workers can find the classes by name.

    on_ray.main(*map(Path, sys.argv[1:]))
