"""The state store behind `--state`, in SQLite or PostgreSQL: transactions and migration."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import sqlalchemy as sa

from pcir.errors import InputError, PcirError, require
from pcir.provenance import check_format_version
from pcir_serving.errors import StateUnavailable
from pcir_serving.settings import Settings
from pcir_serving.state.history import note_revision
from pcir_serving.state.schema import HISTORY, JOBS, SCHEMA, SECRETS, VERSION, WINDOWS

logger = logging.getLogger(__name__)

T = TypeVar("T")
Args = TypeVarTuple("Args")

FILE = "state.sqlite"
_IS_KEYED = sa.select(sa.exists().where(SECRETS.c.name == "keyed"))

# Writers read, add and write back, so they take turns. A replica that freezes or is cut off while
# it is their turn loses it.
_WRITE_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": (
        "SET LOCAL statement_timeout = '15s'; "
        "SET LOCAL idle_in_transaction_session_timeout = '10s'; "
        f"SELECT pg_advisory_xact_lock({int.from_bytes(b'pcir')})"
    ),
}
# Left to itself, libpq waits minutes for a host that has gone. The URL may say otherwise.
_TIMEOUTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
}


class StateStoreError(PcirError):
    """The database cannot be used just now. The message is the driver's."""


class _KeysNeeded(StateStoreError):
    pass


class Store:
    """The database that workers share. It connects and migrates on first use.

    Transactions block, so the event loop runs them through `ask`. The state holds patient ids, so
    once a server that `has_keys` has opened it, no server without keys can use it.
    """

    def __init__(self, state: str, *, has_keys: bool = False) -> None:
        url = _url(state)
        self._has_keys = has_keys
        self.is_local = url.get_backend_name() == "sqlite"
        if self.is_local:
            self._engine = sa.create_engine(url)
            sa.event.listen(self._engine, "connect", _tune_sqlite)
        else:
            require("psycopg", extra="postgres", purpose="State in PostgreSQL")
            self._engine = sa.create_engine(
                url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query}),
                pool_pre_ping=True,
                # Prepared statements would fail behind a connection pooler.
                connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
            )
        self._migrated = False
        # Threads of its own, so that a database that hangs takes none from scoring.
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="store")

    def __str__(self) -> str:
        """Where the state is, with no password, which may also be in the URL's query."""
        url = self._engine.url
        return str(url.database if self.is_local else url.set(drivername="postgresql", query={}))

    async def ask(self, work: Callable[[*Args], T], *args: *Args, seconds: float = 6.0) -> T:
        """Run a function that uses the store on a thread, or raise `StateUnavailable`."""
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._threads.submit(work, *args))
        except (PcirError, TimeoutError) as error:
            cause = str(error) or f"no answer in {seconds:g} s"
            raise StateUnavailable(f"The state store cannot be used ({cause}).") from None

    def now(self, connection: sa.Connection) -> float:
        """Unix time by the database's clock, as those of replicas may differ."""
        if self.is_local:
            return time.time()
        clock = sa.select(sa.extract("epoch", sa.func.clock_timestamp()))
        return float(connection.execute(clock).scalar_one())

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """Open a transaction. Only one that may `write` is open at a time, across all workers."""
        if not self._migrated:
            with self._begin(write=True) as connection:
                had_keys = _migrate(connection)
                if (had_keys or self._has_keys) and not connection.scalar(_IS_KEYED):
                    connection.execute(sa.insert(SECRETS).values(name="keyed", value=b""))
            self._migrated = True
        with self._begin(write=write) as connection:
            if not self._has_keys and connection.scalar(_IS_KEYED):
                raise _KeysNeeded("it is a keyed server's: give API keys, or another --state")
            yield connection

    def close(self) -> None:
        """Close every connection."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    @contextmanager
    def _begin(self, *, write: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if write:
                    connection.exec_driver_sql(_WRITE_LOCKS[self._engine.dialect.name])
                yield connection
        except sa.exc.SQLAlchemyError as error:
            if isinstance(error, sa.exc.ProgrammingError):
                self._migrated = False  # Its tables are gone if the database came back empty.
            # SQLAlchemy's own message would add the statement and its parameters.
            cause = str(getattr(error, "orig", error))
            raise StateStoreError(cause.partition("\n")[0]) from None


def with_own_state(settings: Settings) -> Settings:
    """Move a keyless server out of a keyed server's folders, which it may share by default."""
    if settings.has_keys or "://" in settings.state:
        return settings
    with closing(Store(settings.state)) as store, suppress(StateStoreError):
        try:
            with store.transaction():
                pass
        except _KeysNeeded:
            own = Path(settings.state, "keyless")
            logger.warning("%s is a keyed server's. This one has no keys, and uses %s.", store, own)
            jobs = settings.job_folder and settings.job_folder / own.name
            return settings.model_copy(update={"state": str(own), "job_folder": jobs})
    return settings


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
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(state)
        # A bare @ in a password would put the rest of it in the host's name, and so in messages.
        is_split = "@" in f"{url.host}{url.database}{list(url.query)}"
        if url.get_backend_name() in ("postgresql", "postgres") and not is_split:
            return url
    raise InputError(
        "--state is neither a folder nor a valid postgresql:// URL. In a password, write @ as %40."
    )


def _migrate(connection: sa.Connection) -> bool:
    """Bring any earlier release's state up to date, and tell whether it was a keyed server's."""
    SCHEMA.create(connection, checkfirst=True)
    version = connection.scalar(sa.select(SCHEMA.c.version)) or 0
    check_format_version("The state store", version, VERSION)
    if version == VERSION:
        return False
    SCHEMA.metadata.create_all(connection)
    for table in SCHEMA.metadata.tables.values():
        present = {column["name"] for column in sa.inspect(connection).get_columns(table.name)}
        for column in (column for column in table.c if column.name not in present):
            definition = sa.schema.CreateColumn(column).compile(connection)
            connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
    # Text from before schema 3 still reads, but a key must be spelt the way that it is looked up.
    for table in (WINDOWS, HISTORY) if version < 3 else ():
        for site in connection.scalars(sa.select(table.c.site).distinct()).all():
            unescaped = table.c.site == sa.literal(site, sa.Text)
            connection.execute(sa.update(table).where(unescaped).values(site=site))
    # Schema 4 knows what was served. The job queue puts earlier jobs' slides in its worklist.
    times = sa.select(HISTORY.c.time, HISTORY.c.revision)
    served = connection.execute(times.union_all(sa.select(JOBS.c.created, JOBS.c.revision)))
    for revision in dict.fromkeys(row[1] for row in sorted(row for row in served if row[1])):
        note_revision(connection, revision)
    connection.execute(sa.delete(SCHEMA))
    connection.execute(sa.insert(SCHEMA).values(version=VERSION))
    return bool(connection.scalar(sa.select(sa.exists().where(JOBS.c.owner != "keyless"))))


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # Readers never wait, and a commit needs no fsync. A power cut can lose the last commits, but
    # cannot damage the file.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
