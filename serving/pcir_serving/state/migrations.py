"""The migrations that bring a state store of any earlier release up to `schema`."""

from collections.abc import Callable

import sqlalchemy as sa

from pcir.provenance import check_format_version
from pcir_serving.state.schema import SCHEMA, PortableText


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


def _add_slides_revisions_and_feedback(connection: sa.Connection) -> None:
    for table, column, kind in (
        ("pcir_drift_windows", "updated_at", sa.Double()),
        ("pcir_drift_history", "event", sa.Text()),
        ("pcir_drift_history", "revision", sa.Text()),
        ("pcir_jobs", "revision", sa.Text()),
        ("pcir_jobs", "owner", sa.Text()),
        ("pcir_jobs", "served_as", sa.Text()),
        ("pcir_jobs", "reading", sa.Text()),
    ):
        connection.exec_driver_sql(
            f"ALTER TABLE {table} ADD COLUMN {column} {kind.compile(connection.dialect)}"
        )
    for table in ("pcir_drift_windows", "pcir_drift_history"):
        _escape_sites(connection, table)
    tables = sa.MetaData()
    sa.Table(
        "pcir_drift_slides",
        tables,
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("slide_hash", sa.Text, nullable=False),
        sa.Column("patient_hash", sa.Text, nullable=False),
        sa.Column("report", sa.Text, nullable=False),
    )
    sa.Table(
        "pcir_secrets",
        tables,
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.LargeBinary, nullable=False),
    )
    sa.Table(
        "pcir_feedback",
        tables,
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("site", sa.Text, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("slide", sa.Text),
        sa.Column("patient", sa.Text),
        sa.Column("label", sa.Boolean, nullable=False),
        sa.Column("is_anomaly", sa.Boolean, nullable=False),
        sa.Column("sampling", sa.Text, nullable=False),
        sa.Column("promised_rate", sa.Double),
    )
    tables.create_all(connection, checkfirst=False)


def _add_worklist(connection: sa.Connection) -> None:
    """The slides of earlier jobs are in files, so the queue of jobs lists them when it starts."""
    for statement in _WORKLIST_STATEMENTS.split(";"):
        connection.exec_driver_sql(statement)
    if connection.exec_driver_sql("SELECT 1 FROM pcir_jobs WHERE owner <> 'keyless'").first():
        connection.execute(sa.text("INSERT INTO pcir_secrets VALUES ('keyed', :no)"), {"no": b""})


_WORKLIST_STATEMENTS = """
    ALTER TABLE pcir_jobs ADD COLUMN is_listed BOOLEAN;
    ALTER TABLE pcir_feedback ADD COLUMN mpp DOUBLE PRECISION;
    ALTER TABLE pcir_feedback ADD COLUMN image_id TEXT;
    CREATE TABLE pcir_revisions (
        revision TEXT NOT NULL PRIMARY KEY, rank INTEGER NOT NULL, promised_rate DOUBLE PRECISION);
    INSERT INTO pcir_revisions (revision, rank)
        SELECT revision, -ROW_NUMBER() OVER (ORDER BY MIN(time)) FROM (
            SELECT revision, time FROM pcir_drift_history
            UNION ALL SELECT revision, created FROM pcir_jobs
        ) AS served WHERE revision <> '' GROUP BY revision;
    CREATE TABLE pcir_scored_files (stamp TEXT NOT NULL PRIMARY KEY);
    CREATE TABLE pcir_worklist (
        id TEXT NOT NULL PRIMARY KEY, slide_hash TEXT NOT NULL, job TEXT NOT NULL, owner TEXT,
        is_upload BOOLEAN NOT NULL, site TEXT NOT NULL, revision TEXT NOT NULL,
        revision_rank INTEGER NOT NULL, rank DOUBLE PRECISION NOT NULL, verdict TEXT NOT NULL,
        scored_at DOUBLE PRECISION NOT NULL, names TEXT NOT NULL, entry TEXT NOT NULL,
        is_reviewed BOOLEAN NOT NULL, diagnosis TEXT, reviewed_by TEXT,
        reviewed_at DOUBLE PRECISION, note TEXT, draw TEXT);
    CREATE INDEX pcir_worklist_order ON pcir_worklist (revision_rank, rank, id);
    CREATE INDEX pcir_worklist_state ON pcir_worklist (is_reviewed, revision_rank, rank, id);
    CREATE INDEX pcir_worklist_site ON pcir_worklist (site, is_reviewed, revision_rank, rank, id);
    CREATE INDEX pcir_worklist_scored ON pcir_worklist (scored_at);
    CREATE INDEX pcir_worklist_slide ON pcir_worklist (slide_hash);
    CREATE INDEX pcir_worklist_job ON pcir_worklist (job)
"""


def _escape_sites(connection: sa.Connection, name: str) -> None:
    """Text stored as it is still reads, but a key must be spelt the way that it is looked up."""
    table = sa.table(name, sa.column("site", sa.Text))
    for site in connection.scalars(sa.select(table.c.site).distinct()).all():
        escaped = sa.literal(site, PortableText)
        connection.execute(sa.update(table).where(table.c.site == site).values(site=escaped))


# A database at version N has had the first N. Append, and never edit: each spells out its own
# tables, so that it does the same thing however the definitions above change.
MIGRATIONS: tuple[Callable[[sa.Connection], None], ...] = (
    _create_windows,
    _create_history_and_jobs,
    _add_slides_revisions_and_feedback,
    _add_worklist,
)


def migrate(connection: sa.Connection) -> None:
    """Bring the database up to date. The caller holds the write lock."""
    SCHEMA.create(connection, checkfirst=True)
    version = connection.scalar(sa.select(SCHEMA.c.version)) or 0
    check_format_version("The state store", version, len(MIGRATIONS))
    if version < len(MIGRATIONS):
        for migration in MIGRATIONS[version:]:
            migration(connection)
        connection.execute(sa.delete(SCHEMA))
        connection.execute(sa.insert(SCHEMA).values(version=len(MIGRATIONS)))
