"""The revisions that have been served on this state, each with the rate that it promised."""

import sqlalchemy as sa

from pcir_serving.state.schema import REVISIONS
from pcir_serving.state.store import Store


def note_revision(connection: sa.Connection, revision: str, rate: float | None = None) -> int:
    """Record a revision, and return its rank. The caller holds the write lock."""
    this = REVISIONS.c.revision == revision
    rank: int | None = connection.scalar(sa.select(REVISIONS.c.rank).where(this))
    if rank is None:
        rank = (connection.scalar(sa.select(sa.func.min(REVISIONS.c.rank))) or 0) - 1
        connection.execute(sa.insert(REVISIONS).values(revision=revision, rank=rank))
    if rate is not None:
        connection.execute(sa.update(REVISIONS).where(this).values(promised_rate=rate))
    return rank


def served_revisions(store: Store, current: str, rate: float) -> list[str]:
    """List every revision, the current one included."""
    with store.transaction(write=True) as connection:
        note_revision(connection, current, rate)
        return list(promised_rates(connection))


def promised_rates(connection: sa.Connection) -> dict[str, float | None]:
    """Return each revision's false-positive rate, where it is known."""
    return {row.revision: row.promised_rate for row in connection.execute(sa.select(REVISIONS))}
