"""The past: the revisions that were served, and each site's drift."""

import json
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from pcir.drift.report import DriftReport, State
from pcir_serving.state.schema import HISTORY, REVISIONS

MAX_POINTS = 1440
_POINT_SECONDS = 60

Event = Literal["reset", "model_changed"]


class DriftPoint(BaseModel):
    """A site's drift at one time."""

    time: datetime
    state: State
    signals: dict[str, dict[Literal["value", "threshold"], float]]
    event: Event | None = Field(description="The window was emptied, or the revision changed.")
    revision: str | None = Field(description="What was served; null if an older pcir wrote this.")


def note_revision(connection: sa.Connection, revision: str, rate: float | None = None) -> int:
    """Record a revision and its promised rate, and return its rank. The caller may write."""
    this = REVISIONS.c.revision == revision
    rank: int | None = connection.scalar(sa.select(REVISIONS.c.rank).where(this))
    if rank is None:
        rank = (connection.scalar(sa.select(sa.func.min(REVISIONS.c.rank))) or 0) - 1
        connection.execute(sa.insert(REVISIONS).values(revision=revision, rank=rank))
    if rate is not None:
        connection.execute(sa.update(REVISIONS).where(this).values(promised_rate=rate))
    return rank


def note(
    connection: sa.Connection,
    report: DriftReport,
    now: float,
    revision: str,
    event: Event | None = None,
) -> None:
    """Keep a point a minute, and one for each change of state and each event.

    The caller holds the write lock.
    """
    ours = HISTORY.c.site == report.site
    signals = {n: {"value": s.value, "threshold": s.threshold} for n, s in report.signals.items()}
    point = {"state": report.state, "signals": json.dumps(signals), "revision": revision}
    newest = sa.select(HISTORY).where(ours).order_by(HISTORY.c.number.desc()).limit(1)
    last = connection.execute(newest).first()
    if last and not event:
        if last.revision not in (None, revision):
            event = "model_changed"
        is_same_minute = last.time // _POINT_SECONDS == now // _POINT_SECONDS
        # In a rolling update two revisions take turns, which must not crowd out the history.
        is_like_last = last.event == event if event else last.state == report.state
        if is_same_minute and is_like_last and last.event != "reset":
            that_point = sa.update(HISTORY).where(ours, HISTORY.c.number == last.number)
            connection.execute(that_point, {**point, "time": last.time if last.event else now})
            return
    number = last.number + 1 if last else 1
    identity = {"site": report.site, "number": number}
    connection.execute(sa.insert(HISTORY), {**identity, **point, "time": now, "event": event})
    connection.execute(sa.delete(HISTORY).where(ours, HISTORY.c.number <= number - MAX_POINTS))
