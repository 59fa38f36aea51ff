"""The tables as they are now, and the migrations that lead to them."""

from collections.abc import Callable

import sqlalchemy as sa

from pcir.errors import InputError

_metadata = sa.MetaData()

SCHEMA = sa.Table("pcir_schema", _metadata, sa.Column("version", sa.Integer, nullable=False))

WINDOWS = sa.Table(
    "pcir_drift_windows",
    _metadata,
    sa.Column("site", sa.Text, primary_key=True),
    sa.Column("monitor_key", sa.Text, primary_key=True),
    sa.Column("sums", sa.LargeBinary),  # `Window.to_bytes`, or null once emptied.
    sa.Column("emptied_at", sa.Double, nullable=False),  # Unix time, or 0.
)

HISTORY = sa.Table(
    "pcir_drift_history",
    _metadata,
    sa.Column("site", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("signals", sa.Text, nullable=False),  # JSON.
)

JOBS = sa.Table(
    "pcir_jobs",
    _metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("request", sa.Text, nullable=False),  # A `JobOrder`, as JSON.
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("ended", sa.Double),
    sa.Column("total", sa.BigInteger),
    sa.Column("done", sa.BigInteger, nullable=False),
    sa.Column("summary", sa.Text),  # JSON.
    sa.Column("message", sa.Text),
    sa.Column("holder", sa.Text),
    sa.Column("held_until", sa.Double),
    sa.Column("lapses", sa.Integer, nullable=False),  # Leases that ran out since the last progress.
)


def _create_windows(connection: sa.Connection) -> None:
    sa.Table(
        "pcir_drift_windows",
        sa.MetaData(),
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("monitor_key", sa.Text, primary_key=True),
        sa.Column("sums", sa.LargeBinary),
        sa.Column("emptied_at", sa.Double, nullable=False),
    ).create(connection)


def _create_history_and_jobs(connection: sa.Connection) -> None:
    sa.Table(
        "pcir_drift_history",
        sa.MetaData(),
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("signals", sa.Text, nullable=False),
    ).create(connection)
    sa.Table(
        "pcir_jobs",
        sa.MetaData(),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("ended", sa.Double),
        sa.Column("total", sa.BigInteger),
        sa.Column("done", sa.BigInteger, nullable=False),
        sa.Column("summary", sa.Text),
        sa.Column("message", sa.Text),
        sa.Column("holder", sa.Text),
        sa.Column("held_until", sa.Double),
        sa.Column("lapses", sa.Integer, nullable=False),
    ).create(connection)


# A database at version N has had the first N. Append, and never edit: each spells out its own
# tables, so that it does the same thing however the definitions above change.
MIGRATIONS: tuple[Callable[[sa.Connection], None], ...] = (
    _create_windows,
    _create_history_and_jobs,
)


def migrate(connection: sa.Connection) -> None:
    """Bring the database up to date. The caller holds the write lock."""
    SCHEMA.create(connection, checkfirst=True)
    version = connection.scalar(sa.select(SCHEMA.c.version)) or 0
    if version > len(MIGRATIONS):
        raise InputError(
            f"The state has schema version {version}, and this pcir reads up to "
            f"{len(MIGRATIONS)}. Upgrade pcir, or choose another --state."
        )
    if version < len(MIGRATIONS):
        for migration in MIGRATIONS[version:]:
            migration(connection)
        connection.execute(sa.delete(SCHEMA))
        connection.execute(sa.insert(SCHEMA).values(version=len(MIGRATIONS)))
