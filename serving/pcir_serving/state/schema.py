"""The state store's tables as they are now. A change here needs a step in `migrations`."""

import sqlalchemy as sa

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
    sa.Column("lapses", sa.Integer, nullable=False),  # Leases that ran out since the last progress.
    sa.Column("revision", PortableText),  # Null, like `owner`, in a job from before version 3.
    sa.Column("owner", PortableText),  # Identifies the API keys of the server that took the job.
    sa.Column("served_as", PortableText),  # Identifies the bundle path and rate that it served.
    sa.Column("reading", PortableText),  # How the job's data was read, as JSON.
)

FEEDBACK = sa.Table(
    "pcir_feedback",
    _metadata,
    sa.Column("id", PortableText, primary_key=True),  # `Review.id`.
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
)
