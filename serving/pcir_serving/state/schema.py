"""The state's tables. A new table, or a new column that may be null, needs a higher `VERSION`."""

import sqlalchemy as sa

VERSION = 4
_ESCAPED = "\x01"


class PortableText(sa.TypeDecorator[str]):
    """Text that is stored as ASCII, since a LATIN1 database cannot hold a site named Łódź."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        """Escape what is not printable ASCII, behind a marker."""
        if value is None or (value.isascii() and value.isprintable()):
            return value
        return _ESCAPED + value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        """Undo the escaping."""
        if value is None or not value.startswith(_ESCAPED):
            return value
        return value[1:].encode().decode("unicode_escape")


_metadata = sa.MetaData()

SCHEMA = sa.Table("pcir_schema", _metadata, sa.Column("version", sa.Integer, nullable=False))

WINDOWS = sa.Table(
    "pcir_drift_windows",
    _metadata,
    sa.Column("site", PortableText, primary_key=True),
    sa.Column("monitor_key", PortableText, primary_key=True),
    sa.Column("sums", sa.LargeBinary),  # `Window.to_bytes`, or null once emptied.
    sa.Column("emptied_at", sa.Double, nullable=False),  # Unix time, or 0.
    sa.Column("updated_at", sa.Double),
)

HISTORY = sa.Table(
    "pcir_drift_history",
    _metadata,
    sa.Column("site", PortableText, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("state", PortableText, nullable=False),
    sa.Column("signals", PortableText, nullable=False),  # JSON.
    sa.Column("event", PortableText),
    sa.Column("revision", PortableText),
)

SLIDES = sa.Table(
    "pcir_drift_slides",
    _metadata,
    sa.Column("site", PortableText, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("slide_hash", PortableText, nullable=False),
    sa.Column("patient_hash", PortableText, nullable=False),
    sa.Column("report", PortableText, nullable=False),  # JSON.
)

SECRETS = sa.Table(
    "pcir_secrets",
    _metadata,
    sa.Column("name", PortableText, primary_key=True),
    sa.Column("value", sa.LargeBinary, nullable=False),
)

JOBS = sa.Table(
    "pcir_jobs",
    _metadata,
    sa.Column("id", PortableText, primary_key=True),
    sa.Column("state", PortableText, nullable=False),
    sa.Column("model", PortableText, nullable=False),
    sa.Column("request", PortableText, nullable=False),  # A `JobRequest`, as JSON.
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("ended", sa.Double),
    sa.Column("total", sa.BigInteger),
    sa.Column("done", sa.BigInteger, nullable=False),
    sa.Column("summary", PortableText),  # JSON.
    sa.Column("message", PortableText),
    sa.Column("holder", PortableText),
    sa.Column("held_until", sa.Double),
    # Leases that have expired since the last progress.
    sa.Column("lapses", sa.Integer, nullable=False, key="expiries"),
    sa.Column("revision", PortableText),  # Null in a job from before schema 3.
    sa.Column("owner", PortableText),  # The name of the key that submitted it.
    sa.Column("served_as", PortableText),  # Identifies the bundle path and rate that it served.
    sa.Column("reading", PortableText),  # How the job's data was read, as JSON.
    sa.Column("is_listed", sa.Boolean),  # Whether all of its slides have reached the worklist.
)

FEEDBACK = sa.Table(
    "pcir_feedback",
    _metadata,
    sa.Column("id", PortableText, primary_key=True),  # `Label.id`.
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("revision", PortableText, nullable=False),
    sa.Column("site", PortableText, nullable=False),
    sa.Column("path", PortableText, nullable=False),
    sa.Column("slide", PortableText),
    sa.Column("patient", PortableText),
    sa.Column("label", sa.Boolean, nullable=False),
    sa.Column("is_anomaly", sa.Boolean, nullable=False),
    sa.Column("sampling", PortableText, nullable=False),
    sa.Column("promised_rate", sa.Double),
    sa.Column("mpp", sa.Double),
    sa.Column("image_id", PortableText),
)

REVISIONS = sa.Table(
    "pcir_revisions",
    _metadata,
    sa.Column("revision", PortableText, primary_key=True),
    sa.Column("rank", sa.Integer, nullable=False),  # Lower for each that is first served later.
    sa.Column("promised_rate", sa.Double),
)

WORKLIST = sa.Table(
    "pcir_worklist",
    _metadata,
    sa.Column("id", PortableText, primary_key=True),
    sa.Column("slide_hash", PortableText, nullable=False, index=True),  # Under any revision.
    sa.Column("job", PortableText, nullable=False, index=True),
    sa.Column("owner", PortableText),  # The name of its slide's key, if only one has sent it.
    sa.Column("site", PortableText, nullable=False),
    sa.Column("revision", PortableText, nullable=False),
    sa.Column("revision_rank", sa.Integer, nullable=False),
    sa.Column("rank", sa.Double, nullable=False),  # Lower for a more suspicious slide.
    sa.Column("verdict", PortableText, nullable=False),
    sa.Column("scored_at", sa.Double, nullable=False, index=True),
    sa.Column("names", sa.Text, nullable=False),  # Its ids and path, for searching.
    sa.Column("entry", PortableText, nullable=False),  # A `ListedSlide`, as JSON.
    sa.Column("is_reviewed", sa.Boolean, nullable=False),
    sa.Column("diagnosis", PortableText),
    sa.Column("reviewed_by", PortableText),
    sa.Column("reviewed_at", sa.Double),
    sa.Column("note", PortableText),
    sa.Column("draw", PortableText),  # The random draw that took it.
    sa.Column("is_remnant", sa.Boolean),  # Whether its site's day has lost a row.
    sa.Index("pcir_worklist_order", "revision_rank", "rank", "id"),
    sa.Index("pcir_worklist_state", "is_reviewed", "revision_rank", "rank", "id"),
    sa.Index("pcir_worklist_site", "site", "revision_rank", "rank", "id"),
    sa.Index("pcir_worklist_site_state", "site", "is_reviewed", "revision_rank", "rank", "id"),
)

# A hash of each file's path, size and time, which outlives its row: the file is never new again.
SCORED_FILES = sa.Table(
    "pcir_scored_files", _metadata, sa.Column("stamp", PortableText, primary_key=True)
)
