"""One model's drift windows in the store, and the reports on them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from pcir.drift import Monitor
from pcir.drift.report import DriftReport
from pcir.drift.window import Window
from pcir_serving.schemas import DriftPoint
from pcir_serving.state import history
from pcir_serving.state.schema import WINDOWS
from pcir_serving.state.store import StateStoreError, Store

logger = logging.getLogger(__name__)

SITE_LIMIT = "This site is scored but not monitored: the server is at its limit of sites."
_DAMAGED = "This site's stored window cannot be used. Empty it with DELETE /v1/drift/SITE."


class Arrival(NamedTuple):
    """What one request adds to its site's window."""

    time: float
    slide: str | None
    observations: Sequence[NDArray[np.floating]]


class Windows:
    """Each method is one transaction, and blocks. For one thread at a time."""

    def __init__(self, store: Store, monitor: Monitor, max_sites: int) -> None:
        self._store = store
        self._monitor = monitor
        self._max_sites = max_sites
        self._judged: dict[str, tuple[bytes | None, DriftReport]] = {}

    def add(self, arrivals: Mapping[str, Sequence[Arrival]]) -> list[DriftReport]:
        """Add all the arrivals or none, and report on their sites."""
        with self._store.transaction(write=True) as connection:
            outcomes = {site: self._add(connection, site, arrivals[site]) for site in arrivals}
        # Judged after the commit, while the lock is free for other workers.
        reports = [
            outcome if isinstance(outcome, DriftReport) else self._judge(site, outcome)
            for site, outcome in outcomes.items()
        ]
        if judged := [report for report in reports if report.state != "unavailable"]:
            # The arrivals are in. An error from here would have them added a second time.
            with suppress(StateStoreError), self._store.transaction(write=True) as connection:
                now = self._store.now(connection)
                for report in judged:
                    history.note(connection, report, now)
        return reports

    def points(self, site: str) -> list[DriftPoint] | None:
        """The site's history, under earlier models too. None if nothing is known of the site."""
        with self._store.transaction() as connection:
            points = history.points(connection, site)
        return points if points or self.reports(site) else None

    def reports(self, site: str | None = None) -> list[DriftReport]:
        """On every site that has sent patches to this model, or on the one named."""
        query = sa.select(WINDOWS) if site is None else sa.select(WINDOWS).where(self._row(site))
        with self._store.transaction() as connection:
            rows = self._ours(connection, query)
        return [self._judge(row.site, row.sums) for row in sorted(rows, key=lambda row: row.site)]

    def empty(self, site: str, now: float) -> bool:
        """Whether the site had a window."""
        change = sa.update(WINDOWS).where(self._row(site)).values(sums=None, emptied_at=now)
        with self._store.transaction(write=True) as connection:
            return connection.execute(change).rowcount > 0

    def _add(
        self, connection: sa.Connection, site: str, arrivals: Sequence[Arrival]
    ) -> bytes | DriftReport | None:
        """The site's new sums, or the report that says why it has none."""
        row = connection.execute(sa.select(WINDOWS).where(self._row(site))).first()
        if row is None and not self._admit(connection, site):
            return DriftReport(site=site, state="unavailable", message=SITE_LIMIT)
        sums, emptied_at = (row.sums, row.emptied_at) if row else (None, 0.0)
        # What another worker was still holding when the window was emptied went with it.
        arrivals = [arrival for arrival in arrivals if arrival.time >= emptied_at]
        if not arrivals:
            return sums
        try:
            window = _window(sums)
            for arrival in arrivals:
                for observation in arrival.observations:
                    window.add(arrival.slide, observation)
        except Exception:  # noqa: BLE001 - One site's damaged row must not stop the others.
            return DriftReport(site=site, state="unavailable", message=_DAMAGED)
        sums = window.to_bytes()
        connection.execute(sa.update(WINDOWS).where(self._row(site)).values(sums=sums))
        return sums

    def _admit(self, connection: sa.Connection, site: str) -> bool:
        """Give a new site a row. At the limit, it may take the place of an emptied one."""
        is_empty = WINDOWS.c.sums.is_(None).label("is_empty")
        known = self._ours(connection, sa.select(WINDOWS.c.site, WINDOWS.c.monitor_key, is_empty))
        if len(known) >= self._max_sites:
            emptied = next((row.site for row in known if row.is_empty), None)
            if emptied is None:
                return False
            connection.execute(sa.delete(WINDOWS).where(self._row(emptied)))
            history.forget(connection, emptied)
        key = self._monitor.key(site)
        connection.execute(sa.insert(WINDOWS).values(site=site, monitor_key=key, emptied_at=0))
        return True

    def _judge(self, site: str, sums: bytes | None) -> DriftReport:
        if site in self._judged and self._judged[site][0] == sums:
            return self._judged[site][1]
        try:
            report = self._monitor.report(site, _window(sums))
        except Exception:
            logger.exception("The drift window of %s cannot be judged.", site)
            report = DriftReport(site=site, state="unavailable", message=_DAMAGED)
        if len(self._judged) > self._max_sites:  # Sites have come and gone.
            self._judged.clear()
        self._judged[site] = sums, report
        return report

    def _row(self, site: str) -> sa.ColumnElement[bool]:
        return (WINDOWS.c.site == site) & (WINDOWS.c.monitor_key == self._monitor.key(site))

    def _ours(self, connection: sa.Connection, query: sa.Executable) -> list[Any]:
        """Other models' windows are left alone, for a rollback or a replica that serves them."""
        rows = connection.execute(query)
        return [row for row in rows if row.monitor_key == self._monitor.key(row.site)]


def _window(sums: bytes | None) -> Window:
    return Window() if sums is None else Window.from_bytes(sums)
