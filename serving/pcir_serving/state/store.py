"""The database behind `--state`: connections, the write lock, and one error for every failure."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from pcir.errors import InputError, PcirError
from pcir_serving.state.schema import migrate

FILE = "state.sqlite"

# Writers read, add and write back, so they take turns. This is all that differs by database.
_WRITE_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": f"SELECT pg_advisory_xact_lock({int.from_bytes(b'pcir')})",
}


class StoreError(PcirError):
    """The database cannot be used just now. The message is the driver's."""


class Store:
    """Connects, and migrates, on first use. Its calls block: keep them off the event loop."""

    def __init__(self, state: str) -> None:
        url = _url(state)
        self.is_local = url.get_backend_name() == "sqlite"
        try:
            self._engine = sa.create_engine(url, pool_pre_ping=not self.is_local)
        except (ImportError, sa.exc.ArgumentError) as error:
            raise PcirError(f"--state {url} needs a driver that is missing: {error}.") from None
        if self.is_local:
            sa.event.listen(self._engine, "connect", _tune_sqlite)
        self._migrated = False

    def __str__(self) -> str:
        """Where the state is, with no password."""
        return str(self._engine.url.database if self.is_local else self._engine.url)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """Commits on leaving. Only one that may `write` is open at a time, across all workers."""
        if not self._migrated:
            with self._begin(write=True) as connection:
                migrate(connection)
            self._migrated = True
        with self._begin(write=write) as connection:
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if write:
                    connection.exec_driver_sql(_WRITE_LOCKS[self._engine.dialect.name])
                yield connection
        except sa.exc.SQLAlchemyError as error:
            # SQLAlchemy's own message would add the statement and its parameters.
            cause = str(getattr(error, "orig", error))
            raise StoreError(cause.partition("\n")[0]) from error


def _url(state: str) -> sa.URL:
    if "://" not in state:
        try:
            Path(state).mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The state folder {state} cannot be made: {error.strerror}. "
                "Choose another --state."
            ) from None
        return sa.URL.create("sqlite", database=str(Path(state, FILE)))
    try:
        url = sa.make_url(state)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() != "postgresql":
        raise InputError("--state is neither a folder nor a valid postgresql:// URL.")
    return url


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # Readers never wait, and a commit needs no fsync. A power cut can lose the last commits, but
    # cannot damage the file.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
