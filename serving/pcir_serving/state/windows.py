"""One model's drift windows in the store, and the reports on them."""

import json
import logging
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter
from safetensors import SafetensorError

from pcir.drift import DriftReport, Floats, RunningSum, SlideReport, Window
from pcir.drift.window import ANONYMOUS, SlideId, WindowSlide
from pcir.errors import PcirError
from pcir.scorer import Scorer
from pcir_serving.settings import Settings
from pcir_serving.state import history
from pcir_serving.state.schema import HISTORY, SECRETS, SLIDES, WINDOWS
from pcir_serving.state.store import Store

logger = logging.getLogger(__name__)

SITE_LIMIT = "This site is scored but not monitored: the server is at its limit of sites."
_DAMAGED = "This site's stored window cannot be used. Reset it."

MAX_SLIDES = 10_000  # Of a site, kept once they have left its window.
_SLIDE_REPORT = TypeAdapter(SlideReport)
_HOUR = 3600
IDLE_SECONDS = _HOUR  # At the limit, a site that has been silent this long gives up its place.
EXPIRY_SECONDS = 30 * 24 * _HOUR  # Long enough for a rollback to find its windows.

# One for each patch, with None for bare glass; or a whole slide's sum.
Observations = Sequence[Floats | None] | RunningSum


class Arrival(NamedTuple):
    """What one request adds to its site's window."""

    time: float
    slide: str | None
    observations: Observations
    patient: str | None = None


class Windows:
    """Feeds and reads one model's windows. Each method blocks, and may run on any thread."""

    def __init__(self, store: Store, scorer: Scorer, settings: Settings) -> None:
        self.store, self.monitor, self._settings = store, scorer.monitor, settings
        self.revision, self._rate = scorer.bundle.revision, scorer.false_alarm_rate
        # It hears the site of each slide that a request has just made unusable.
        self.on_unusable: Callable[[str], object] = lambda site: None
        self._report = lru_cache(settings.max_sites + len(self.monitor.sites))(self._judge)
        self._damaged: set[str] = set()  # So that each is logged once, and not at every flush.
        self._expired_at = 0.0

    def add(self, arrivals: Mapping[str, Sequence[Arrival]]) -> list[DriftReport]:
        """Add all the arrivals or none, and report on their sites."""
        key = self._key()
        with self.store.transaction(write=True) as connection:
            now = self.store.now(connection)
            if now - self._expired_at > _HOUR:
                self._expire(connection, now)
                history.note_revision(connection, self.revision, self._rate)
            return [self._add(connection, site, arrivals[site], key, now) for site in arrivals]

    def reports(self, site: str | None = None) -> list[DriftReport]:
        """Report on every site that has sent patches to this model, or on the one named."""
        query = sa.select(WINDOWS) if site is None else sa.select(WINDOWS).where(self._row(site))
        key = self._key()
        with self.store.transaction() as connection:
            rows = sorted(self._ours(connection, query), key=lambda row: row.site)
        return [self._report(row.site, row.sums, key) for row in rows]

    def points(self, site: str) -> list[history.DriftPoint] | None:
        """Return the site's history, under earlier models too. None if the site is unknown."""
        query = sa.select(HISTORY).where(HISTORY.c.site == site).order_by(HISTORY.c.number)
        with self.store.transaction() as connection:
            rows = connection.execute(query).mappings().all()
        points = [history.DriftPoint(**{**r, "signals": json.loads(r["signals"])}) for r in rows]
        return points if points or self.reports(site) else None

    def slides(
        self, site: str, slide: str | None, patient: str | None, limit: int
    ) -> list[SlideReport]:
        """Return the checks of a site's slides, newest first: all, or those with these ids."""
        key = self._key()
        wanted = SlideId.of(slide, patient, key=key)
        query = sa.select(SLIDES.c.report).where(SLIDES.c.site == site)
        for column, given in ("slide_hash", wanted.hash), ("patient_hash", wanted.patient_hash):
            query = query.where(SLIDES.c[column] == given) if given else query
        with self.store.transaction() as connection:
            stored = connection.scalar(sa.select(WINDOWS.c.sums).where(self._row(site)))
            newest = connection.scalars(query.order_by(SLIDES.c.number.desc()).limit(limit))
            past = list(map(_SLIDE_REPORT.validate_json, newest))
        present = [s for s in reversed(_slides_in(stored, key)) if wanted.matches(s.id)]
        return [*(self.monitor.report_slide(site, slide) for slide in present), *past][:limit]

    def empty(self, site: str, time: float) -> bool:
        """Empty a site's window of all that came before `time`. Say whether it had one."""
        key = self._key()
        with self.store.transaction(write=True) as connection:
            row = connection.execute(sa.select(WINDOWS).where(self._row(site))).first()
            if row is None:
                return False
            self._note_slides(connection, site, _slides_in(row.sums, key))
            change = sa.update(WINDOWS).where(self._row(site))
            connection.execute(change.values(sums=None, emptied_at=time))
            now = self.store.now(connection)
            history.note(connection, self._report(site, None, key), now, self.revision, "reset")
        return True

    def _add(
        self, connection: sa.Connection, site: str, new: Sequence[Arrival], key: bytes, now: float
    ) -> DriftReport:
        row = connection.execute(sa.select(WINDOWS).where(self._row(site))).first()
        if row is None and not self._admit(connection, site, now):
            return DriftReport(site=site, state="unavailable", message=SITE_LIMIT)
        stored, emptied_at = (row.sums, row.emptied_at) if row else (None, 0.0)
        departed, is_unusable = list[WindowSlide](), self.monitor.is_unusable
        try:
            window = _window(stored, key)
            window.on_leaving = departed.append
            before = {slide: replace(slide.sums) for slide in window.slides}
            # What another worker was still holding when the window was emptied went with it.
            whole = self._feed(site, window, (a for a in new if a.time >= emptied_at), key)
            for slide in {*departed, *window.slides} - whole:
                was, sums = before.get(slide, RunningSum()), slide.sums
                has_grown = (was.count, was.background) != (sums.count, sums.background)
                if has_grown and is_unusable(site, sums) and not is_unusable(site, was):
                    self.on_unusable(site)
            report = self.monitor.follow(site, window, now)
        except Exception:
            if site not in self._damaged:
                logger.exception("The drift window of %s cannot take more patches.", site)
                self._damaged.add(site)
            return DriftReport(site=site, state="unavailable", message=_DAMAGED)
        stored = window.to_bytes() if window.slides else None
        change = sa.update(WINDOWS).where(self._row(site))
        connection.execute(change.values(sums=stored, updated_at=now))
        self._note_slides(connection, site, departed)
        history.note(connection, report, now, self.revision)
        return report

    def _feed(
        self, site: str, window: Window, arrivals: Iterable[Arrival], key: bytes
    ) -> set[WindowSlide]:
        """Returns the whole slides, whose quality their job has judged."""
        whole = set()
        for time, name, observations, patient in arrivals:
            slide = SlideId.of(name, patient, key=key, keep=self._settings.keep_slide_ids)
            if isinstance(observations, RunningSum):
                whole.add(window.append(WindowSlide(slide, replace(observations), time, time)))
            else:
                window.extend(slide, observations, time=time)
                window.split_rescan(slide, partial(self.monitor.is_rescan, site))
        return whole

    def _note_slides(
        self, connection: sa.Connection, site: str, slides: Iterable[WindowSlide]
    ) -> None:
        """Runs of patches without an id are left out: they are many, and nobody can name one."""
        if not (named := [slide for slide in slides if slide.id != ANONYMOUS]):
            return
        ours = SLIDES.c.site == site
        last = connection.scalar(sa.select(sa.func.max(SLIDES.c.number)).where(ours)) or 0
        for number, slide in enumerate(named, last + 1):
            ids = {"slide_hash": slide.id.hash, "patient_hash": slide.id.patient_hash}
            report = json.dumps(asdict(self.monitor.report_slide(site, slide)))
            row = {"site": site, "number": number, "report": report, **ids}
            connection.execute(sa.insert(SLIDES), row)
        connection.execute(sa.delete(SLIDES).where(ours, SLIDES.c.number <= number - MAX_SLIDES))

    def _admit(self, connection: sa.Connection, site: str, now: float) -> bool:
        """Give a new site a row. At the limit, it may take the place of an emptied or idle one."""
        if site not in self.monitor.sites:
            last_used = sa.case((WINDOWS.c.sums.is_(None), 0), else_=WINDOWS.c.updated_at)
            query = sa.select(WINDOWS.c.site, WINDOWS.c.monitor_key, last_used.label("last_used"))
            rows = self._ours(connection, query.order_by("last_used"))
            others = [row for row in rows if row.site not in self.monitor.sites]
            if len(others) >= self._settings.max_sites:
                if not others or now - (others[0].last_used or 0) < IDLE_SECONDS:
                    return False
                self._delete(connection, others[0])
        values = {"site": site, "monitor_key": self.monitor.key(site), "emptied_at": 0}
        connection.execute(sa.insert(WINDOWS).values(values))
        return True

    def _expire(self, connection: sa.Connection, now: float) -> None:
        """Delete windows that are long idle, of any model, but for those of this bundle's sites."""
        undated = sa.update(WINDOWS).where(WINDOWS.c.updated_at.is_(None))
        connection.execute(undated.values(updated_at=now))  # An older pcir wrote these.
        idle = sa.select(WINDOWS.c.site, WINDOWS.c.monitor_key)
        idle = idle.where(WINDOWS.c.updated_at < now - EXPIRY_SECONDS)
        for row in connection.execute(idle).all():
            if row.site not in self.monitor.sites or row.monitor_key != self.monitor.key(row.site):
                self._delete(connection, row)
        self._expired_at = now

    def _delete(self, connection: sa.Connection, row: Any) -> None:
        """A site's past goes with the last of its windows."""
        of_site = WINDOWS.c.site == row.site
        that_window = WINDOWS.c.monitor_key == row.monitor_key
        connection.execute(sa.delete(WINDOWS).where(of_site, that_window))
        is_left = connection.scalar(sa.select(sa.exists().where(of_site)))
        if not is_left and row.site not in self.monitor.sites:
            for table in (HISTORY, SLIDES):
                connection.execute(sa.delete(table).where(table.c.site == row.site))

    def _judge(self, site: str, stored: bytes | None, key: bytes) -> DriftReport:
        try:
            return self.monitor.report(site, _window(stored, key))
        except Exception:
            logger.exception("The drift window of %s cannot be judged.", site)
            return DriftReport(site=site, state="unavailable", message=_DAMAGED)

    def _key(self) -> bytes:
        """The store's is read each time, since all workers must follow if the store is replaced."""
        if self._settings.slide_key:
            return self._settings.slide_key.encode()
        query = sa.select(SECRETS.c.value).where(SECRETS.c.name == "slide_key")
        with self.store.transaction() as connection:
            key: bytes | None = connection.scalar(query)
        if key is None:
            with self.store.transaction(write=True) as connection:
                if (key := connection.scalar(query)) is None:
                    key = secrets.token_bytes(32)
                    connection.execute(sa.insert(SECRETS).values(name="slide_key", value=key))
        return key

    def _row(self, site: str) -> sa.ColumnElement[bool]:
        return (WINDOWS.c.site == site) & (WINDOWS.c.monitor_key == self.monitor.key(site))

    def _ours(self, connection: sa.Connection, query: sa.Executable) -> list[Any]:
        """Other models' windows are left alone, for a rollback or a replica that serves them."""
        rows = connection.execute(query)
        return [row for row in rows if row.monitor_key == self.monitor.key(row.site)]


def _window(stored: bytes | None, key: bytes) -> Window:
    return Window() if stored is None else Window.from_bytes(stored, key)


def _slides_in(stored: bytes | None, key: bytes) -> list[WindowSlide]:
    """None if the window is damaged, which must not stop it from being emptied."""
    try:
        return list(_window(stored, key).slides)
    except (PcirError, SafetensorError, KeyError, ValueError):
        return []
