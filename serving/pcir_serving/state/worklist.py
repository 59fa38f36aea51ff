"""The lab's worklist: a row for each slide that a revision has scored, and the slide's review."""

import hashlib
import json
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, Field

from pcir.parallel import batched
from pcir.slides import WorklistEntry
from pcir_serving.errors import Conflict, NotFound
from pcir_serving.state.revisions import note_revision
from pcir_serving.state.schema import SCORED_FILES, WORKLIST
from pcir_serving.state.store import Store

Diagnosis = Literal["normal", "anomalous", "undetermined"]
Verdict = Literal["flagged", "not_flagged", "none", "unusable"]

DAY = 86_400
_ROW = WORKLIST.c
_ORDER = _ROW.revision_rank, _ROW.rank, _ROW.id
_REVIEW = ("is_reviewed", "diagnosis", "reviewed_by", "reviewed_at", "note")
_VERDICTS: dict[bool | None, Verdict] = {True: "flagged", False: "not_flagged", None: "none"}
_UNSCORED_RANKS = {"unusable": 1e30, "failed": 2e30}
IS_WAITING = _ROW.is_reviewed == sa.false()
IS_JUDGED = _ROW.verdict != "unusable"


class Review(BaseModel):
    """A person's diagnosis of a slide. It holds under every revision that scores the slide."""

    diagnosis: Diagnosis
    by: str = Field(description="The name of the key.")
    time: datetime
    note: str


@dataclass(frozen=True, kw_only=True)
class ListedSlide(WorklistEntry):
    """A row of the worklist. An uploaded slide has the names that it came with.

    Attributes:
        slide_mpp, annotations: The slide's µm per pixel and its file of outlines, as it was read.
        is_drawn: Whether a random draw has taken it.
    """

    id: str = ""
    job: str
    is_upload: bool
    slide_mpp: float | None = None
    annotations: str | None = None
    is_drawn: bool = False
    review: Review | None = None


class WorklistFilter(NamedTuple):
    """Which rows are wanted. A field that is None matches any."""

    site: str | None = None
    revision: str | None = None
    since: date | None = None
    until: date | None = None
    state: Literal["unreviewed", "reviewed", "drawn"] | None = None
    job: str | None = None
    find: str | None = None
    owner: str | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        """Return the filter as SQL."""
        exact = {name: getattr(self, name) for name in ("site", "revision", "job", "owner")}
        found = [_ROW[name] == value for name, value in exact.items() if value]
        found += in_period(_ROW.scored_at, self.since, self.until)
        if self.state:
            found.append(_ROW.is_reviewed == (self.state == "reviewed"))
        if self.state == "drawn":
            found.append(_ROW.draw.is_not(None))
        if self.find:
            found.append(_ROW.names.contains(_searchable(self.find), autoescape=True))
        return found


class Backlog(BaseModel):
    """A site's unreviewed slides of one verdict. `unusable` includes those that failed."""

    site: str
    verdict: Verdict
    slides: int
    drawn: int = Field(description="Those that a random draw has taken.")
    oldest: datetime = Field(description="When the first of them was scored.")


def digest(*parts: object) -> str:
    """Hash some names and numbers."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def in_period(time: sa.Column[float], since: date | None, until: date | None) -> list[Any]:
    """Return the conditions for a Unix time to fall on one of these days, in UTC."""
    start, end = ((day - date(1970, 1, 1)).days * DAY if day else None for day in (since, until))
    return [start is None or time >= start, end is None or time < end + DAY]


def listed(row: Any) -> ListedSlide:
    """Read a row of the table."""
    review = row.diagnosis and Review(
        diagnosis=row.diagnosis, by=row.reviewed_by, time=row.reviewed_at, note=row.note
    )
    scored_at = datetime.fromtimestamp(row.scored_at, UTC).isoformat(timespec="seconds")
    live = {"scored_at": scored_at, "is_drawn": row.draw is not None, "review": review}
    return ListedSlide(**json.loads(row.entry) | live)


class WorklistTable:
    """The worklist in the state. Each method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, slide: ListedSlide, owner: str | None) -> None:
        """Add a row with any review that its slide has, or renew all but a row's review and age."""
        score = slide.slide_score
        values = {
            **{name: getattr(slide, name) for name in ("job", "is_upload", "site", "revision")},
            "rank": _UNSCORED_RANKS[slide.quality] if score is None else -score,
            "verdict": "unusable" if score is None else _VERDICTS[slide.is_anomaly],
            "names": _searchable(f"{slide.patient or ''} {slide.slide} {slide.path}"),
            "entry": json.dumps(vars(slide)),
        }
        with self._store.transaction(write=True) as connection:
            values["revision_rank"] = note_revision(connection, slide.revision)
            if connection.execute(_update(_ROW.id == slide.id).values(values)).rowcount:
                return
            same = digest(slide.folder) if slide.folder else slide.id
            twin = sa.select(*(_ROW[name] for name in _REVIEW)).where(_ROW.slide_hash == same)
            review = connection.execute(twin).mappings().first() or {"is_reviewed": False}
            values |= {**review, "id": slide.id, "slide_hash": same, "owner": owner}
            values["scored_at"] = datetime.fromisoformat(str(slide.scored_at)).timestamp()
            connection.execute(sa.insert(WORKLIST).values(values))

    def find(self, id: str, owner: str | None = None) -> ListedSlide | None:
        """Return one row, if it is `owner`'s or that is None."""
        query = sa.select(WORKLIST).where(_ROW.id == id, *WorklistFilter(owner=owner).conditions())
        with self._store.transaction() as connection:
            return next(map(listed, connection.execute(query).all()), None)

    def page(
        self, wanted: WorklistFilter, limit: int, order: str = "rank", after: str | None = None
    ) -> list[ListedSlide]:
        """Return rows in the order of an index, so that a page costs the same in any worklist."""
        columns: Any = {"rank": _ORDER, "reverse": map(sa.desc, _ORDER)}.get(order)
        query = sa.select(WORKLIST).where(*wanted.conditions())
        with self._store.transaction() as connection:
            if after:
                last = connection.execute(sa.select(*_ORDER).where(_ROW.id == after)).first()
                if last is None:
                    raise NotFound("The slide to go on from is no longer in the worklist.")
                place, mark = sa.tuple_(*_ORDER), sa.tuple_(*last)
                query = query.where(place < mark if order == "reverse" else place > mark)
            query = query.order_by(*(columns or [sa.func.random()])).limit(limit)
            return list(map(listed, connection.execute(query)))

    def backlog(self, owner: str | None = None) -> list[Backlog]:
        """Count the slides that wait for review."""
        group = _ROW.site, _ROW.verdict
        query = sa.select(*group, sa.func.count(), sa.func.count(_ROW.draw))
        query = query.add_columns(sa.func.min(_ROW.scored_at)).group_by(*group).order_by(*group)
        wanted = WorklistFilter(state="unreviewed", owner=owner)
        with self._store.transaction() as connection:
            rows = connection.execute(query.where(*wanted.conditions()))
            return [Backlog(**dict(zip(Backlog.model_fields, row, strict=True))) for row in rows]

    def review(self, id: str, diagnosis: Diagnosis | None, by: str, note: str = "") -> None:
        """Record the diagnosis of a row's slide, or withdraw it with None."""
        same = sa.select(_ROW.slide_hash).where(_ROW.id == id).scalar_subquery()
        with self._store.transaction(write=True) as connection:
            given = [diagnosis, by, self._store.now(connection), note] if diagnosis else [None] * 4
            values = dict(zip(_REVIEW, [bool(diagnosis), *given], strict=True))
            connection.execute(_update(_ROW.slide_hash == same).values(values))

    def draw(self, wanted: WorklistFilter, size: int) -> list[str]:
        """Draw slides at random, reviewed or not: those still waiting are the less suspicious."""
        unfinished = sa.exists().where(*WorklistFilter(wanted.site, state="drawn").conditions())
        query = sa.select(_ROW.id).where(*wanted.conditions(), IS_JUDGED, _ROW.draw.is_(None))
        with self._store.transaction(write=True) as connection:
            if connection.scalar(sa.select(unfinished)):
                raise Conflict("The last draw has slides left to review. Finish it first.")
            ids = list(connection.scalars(query.order_by(sa.func.random()).limit(size)))
            connection.execute(_update(_ROW.id.in_(ids)).values(draw=uuid.uuid4().hex))
        return ids

    def expired(self, days: float) -> list[str]:
        """Return some of the rows that were both scored and reviewed more than `days` ago."""
        with self._store.transaction() as connection:
            limit = self._store.now(connection) - days * DAY
            query = sa.select(_ROW.id).where(_ROW.scored_at < limit, _ROW.reviewed_at < limit)
            return list(connection.scalars(query.limit(500)))

    def delete(self, ids: Collection[str]) -> None:
        """Delete rows."""
        with self._store.transaction(write=True) as connection:
            connection.execute(sa.delete(WORKLIST).where(_ROW.id.in_(ids)))

    def known_files(self, stamps: Iterable[str], *, add: bool = False) -> set[str]:
        """Return the stamps of files that have been scored before. `add` records the others."""
        known: set[str] = set()
        for batch in batched(set(stamps), 500):
            with self._store.transaction(write=add) as connection:
                query = sa.select(SCORED_FILES).where(SCORED_FILES.c.stamp.in_(batch))
                known.update(connection.scalars(query))
                if add and (new := [{"stamp": stamp} for stamp in batch if stamp not in known]):
                    connection.execute(sa.insert(SCORED_FILES), new)
        return known


def _update(which: sa.ColumnElement[bool]) -> sa.Update:
    return sa.update(WORKLIST).where(which)


def _searchable(text: str) -> str:
    """Escaped a letter at a time, so that a part of the text is a part of the result."""
    return text.casefold().encode("unicode_escape").decode()
