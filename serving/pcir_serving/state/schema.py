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


def _create_windows(connection: sa.Connection) -> None:
    sa.Table(
        "pcir_drift_windows",
        sa.MetaData(),
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("monitor_key", sa.Text, primary_key=True),
        sa.Column("sums", sa.LargeBinary),
        sa.Column("emptied_at", sa.Double, nullable=False),
    ).create(connection)


# A database at version N has had the first N. Append, and never edit: each spells out its own
# tables, so that it does the same thing however the definitions above change.
MIGRATIONS: tuple[Callable[[sa.Connection], None], ...] = (_create_windows,)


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
