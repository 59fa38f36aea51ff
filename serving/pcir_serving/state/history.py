"""Each site's drift over time: a point for each minute with traffic, and each change of state."""

import json

import sqlalchemy as sa

from pcir.drift.report import DriftReport
from pcir_serving.schemas import DriftPoint
from pcir_serving.state.schema import HISTORY

MAX_POINTS = 1440
_SECONDS = 60


def note(connection: sa.Connection, report: DriftReport, now: float) -> None:
    """The caller holds the write lock."""
    ours = HISTORY.c.site == report.site
    signals = {n: {"value": s.value, "threshold": s.threshold} for n, s in report.signals.items()}
    point = {"time": now, "state": report.state, "signals": json.dumps(signals)}
    newest = sa.select(HISTORY).where(ours).order_by(HISTORY.c.number.desc()).limit(1)
    last = connection.execute(newest).first()
    if last and last.state == report.state and last.time // _SECONDS == now // _SECONDS:
        connection.execute(sa.update(HISTORY).where(ours, HISTORY.c.number == last.number), point)
        return
    number = last.number + 1 if last else 1
    connection.execute(sa.insert(HISTORY), {"site": report.site, "number": number, **point})
    connection.execute(sa.delete(HISTORY).where(ours, HISTORY.c.number <= number - MAX_POINTS))


def points(connection: sa.Connection, site: str) -> list[DriftPoint]:
    query = sa.select(HISTORY).where(HISTORY.c.site == site).order_by(HISTORY.c.number)
    return [
        DriftPoint(time=row.time, state=row.state, signals=json.loads(row.signals))
        for row in connection.execute(query)
    ]


def forget(connection: sa.Connection, site: str) -> None:
    connection.execute(sa.delete(HISTORY).where(HISTORY.c.site == site))
