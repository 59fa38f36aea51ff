"""A real PostgreSQL of the tests' own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

PASSWORD = "hunter2-of-the-tests"


class Postgres:
    def __init__(self, folder, programs):
        self._folder, self._programs = folder, programs
        # It refuses to run as root.
        self._as = {"user": "nobody", "group": "nogroup"} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(folder, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://pcir:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "-Upcir", "--pwfile=password", "-Ascram-sha-256", "-EUTF8", "--no-sync")

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", settings)

    def create_database(self, name, encoding="UTF8"):
        """Replaces any database of this name with an empty one, and gives its URL."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            connection.execute(
                f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
            )
        return self.url.removesuffix("postgres") + name

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate", check=False)

    def _run(self, program, *arguments, check=True):
        command = [self._programs / program, "--pgdata=data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, **self._as)
        assert not (check and done.returncode), done.stderr


@contextmanager
def running_postgres():
    debians = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debians, key=lambda path: float(path.parts[-3]), default=None)
    if not (initdb := shutil.which("initdb") or newest):
        pytest.skip("PostgreSQL is not installed")
    # Not under pytest's own folder, which other users cannot enter.
    with tempfile.TemporaryDirectory(prefix="pcir-postgres-") as folder:
        postgres = Postgres(Path(folder), Path(initdb).resolve().parent)
        try:
            postgres.start()
            yield postgres
        finally:
            postgres.crash()
