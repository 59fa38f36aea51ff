"""Brings the state of any earlier release up to `schema`."""

import sqlalchemy as sa

from pcir.provenance import check_format_version
from pcir_serving.state.history import note_revision
from pcir_serving.state.schema import HISTORY, JOBS, SCHEMA, SECRETS, WINDOWS

VERSION = 4
KEYED = "keyed"  # Among the secrets, once a server with API keys has opened the state.


def migrate(connection: sa.Connection) -> None:
    """Bring the database up to date. The caller holds the write lock."""
    SCHEMA.create(connection, checkfirst=True)
    version = connection.scalar(sa.select(SCHEMA.c.version)) or 0
    check_format_version("The state store", version, VERSION)
    if version == VERSION:
        return
    _add_tables_and_columns(connection)
    if version < 3:
        _escape_sites(connection)
    if version < 4:
        _recall_servers(connection)
    connection.execute(sa.delete(SCHEMA))
    connection.execute(sa.insert(SCHEMA).values(version=VERSION))


def _add_tables_and_columns(connection: sa.Connection) -> None:
    SCHEMA.metadata.create_all(connection)
    for table in SCHEMA.metadata.tables.values():
        present = {column["name"] for column in sa.inspect(connection).get_columns(table.name)}
        for column in (column for column in table.c if column.name not in present):
            definition = sa.schema.CreateColumn(column).compile(connection)
            connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")


def _escape_sites(connection: sa.Connection) -> None:
    """Text stored as it is still reads, but a key must be spelt the way that it is looked up."""
    for table in (WINDOWS, HISTORY):
        for site in connection.scalars(sa.select(table.c.site).distinct()).all():
            unescaped = table.c.site == sa.literal(site, sa.Text)
            connection.execute(sa.update(table).where(unescaped).values(site=site))


def _recall_servers(connection: sa.Connection) -> None:
    """Find what was served, and whether under keys. The job queue lists the jobs' slides."""
    times = sa.select(HISTORY.c.time, HISTORY.c.revision)
    served = connection.execute(times.union_all(sa.select(JOBS.c.created, JOBS.c.revision)))
    for revision in dict.fromkeys(row[1] for row in sorted(row for row in served if row[1])):
        note_revision(connection, revision)
    if connection.scalar(sa.select(sa.exists().where(JOBS.c.owner != "keyless"))):
        connection.execute(sa.insert(SECRETS).values(name=KEYED, value=b""))
