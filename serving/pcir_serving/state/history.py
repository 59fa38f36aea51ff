"""The past: the revisions served, each site's drift, and the slides that have left its window."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field, TypeAdapter

from pcir.drift.report import DriftReport, SlideReport, State
from pcir.drift.window import SlideId
from pcir_serving.state.schema import HISTORY, REVISIONS, SLIDES

MAX_POINTS = 1440
MAX_SLIDES = 10_000
_POINT_SECONDS = 60
_SLIDE_REPORT = TypeAdapter(SlideReport)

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


def points(connection: sa.Connection, site: str) -> list[DriftPoint]:
    """Return a site's points, oldest first."""
    query = sa.select(HISTORY).where(HISTORY.c.site == site).order_by(HISTORY.c.number)
    rows = connection.execute(query).mappings()
    return [DriftPoint(**{**row, "signals": json.loads(row["signals"])}) for row in rows]


def note_slides(
    connection: sa.Connection, site: str, slides: Sequence[tuple[SlideId, SlideReport]]
) -> None:
    """Keep the checks of slides that are leaving a window. The caller holds the write lock."""
    if not slides:
        return
    ours = SLIDES.c.site == site
    last = connection.scalar(sa.select(sa.func.max(SLIDES.c.number)).where(ours)) or 0
    rows = [
        {
            "site": site,
            "number": number,
            "slide_hash": slide.hash,
            "patient_hash": slide.patient_hash,
            "report": json.dumps(asdict(report)),
        }
        for number, (slide, report) in enumerate(slides, last + 1)
    ]
    connection.execute(sa.insert(SLIDES), rows)
    oldest_kept = last + len(rows) - MAX_SLIDES
    connection.execute(sa.delete(SLIDES).where(ours, SLIDES.c.number <= oldest_kept))


def slides(connection: sa.Connection, site: str, wanted: SlideId, limit: int) -> list[SlideReport]:
    """Return the newest checks of a site's slides that `wanted` matches."""
    query = sa.select(SLIDES.c.report).where(SLIDES.c.site == site)
    if wanted.hash:
        query = query.where(SLIDES.c.slide_hash == wanted.hash)
    if wanted.patient_hash:
        query = query.where(SLIDES.c.patient_hash == wanted.patient_hash)
    newest = connection.scalars(query.order_by(SLIDES.c.number.desc()).limit(limit))
    return [_SLIDE_REPORT.validate_json(report) for report in newest]
