"""The lab's worklist: a row for each slide that a revision has scored, and the slide's review."""

import hashlib
import json
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from pcir.data import site_name
from pcir.parallel import batched
from pcir.slides import WorklistEntry
from pcir_serving.errors import Conflict, NotFound
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.history import note_revision
from pcir_serving.state.schema import SCORED_FILES, WORKLIST
from pcir_serving.state.store import Store

Diagnosis = Literal["normal", "anomalous", "undetermined"]
Verdict = Literal["flagged", "not_flagged", "none", "unusable"]

REVISION, ROW_ID = r"^[0-9a-f]{12}$", r"^[0-9a-f]{32}$"
DAY = 86_400
_ROW, _UPDATE = WORKLIST.c, sa.update(WORKLIST)
_ORDER = _ROW.revision_rank, _ROW.rank, _ROW.id
_ORDERS: Any = {"rank": _ORDER, "reverse": [*map(sa.desc, _ORDER)], "random": [sa.func.random()]}
_REVIEW = ("is_reviewed", "diagnosis", "reviewed_by", "reviewed_at", "note")
_VERDICTS: dict[bool | None, Verdict] = {True: "flagged", False: "not_flagged", None: "none"}
_UNSCORED_RANKS = {"unusable": 1e30, "failed": 2e30}
IS_WAITING = _ROW.is_reviewed == sa.false()
_IS_DRAWN = _ROW.draw.is_not(None)
IS_JUDGED = _ROW.verdict != "unusable"
OF_WHOLE_DAY = _ROW.is_remnant.is_(None)


class Review(BaseModel):
    """A person's diagnosis of a slide. It holds under every revision that scores the slide."""

    diagnosis: Diagnosis
    by: str = Field(description="The name of the key.")
    time: datetime
    note: str


@dataclass(frozen=True, kw_only=True)
class ListedSlide(WorklistEntry):
    """A row of the worklist. An uploaded slide has the names that it came with."""

    id: str = ""
    job: str
    is_upload: bool
    slide_mpp: float | None = None  # As the slide was read.
    annotations: str | None = None  # Its file of outlines.
    earlier_patients: list[str] = field(default_factory=list)  # Other ids that it was sent under.
    review: Review | None = None


class Selection(BaseModel, extra="forbid"):
    """A part of the lab's traffic."""

    site: SiteName | None = None
    revision: str | None = Field(default=None, pattern=REVISION)
    since: date | None = Field(default=None, description="The first day, in UTC.")
    until: date | None = Field(default=None, description="The last day.")

    def where(self, time: sa.ColumnElement[float] = _ROW.scored_at) -> list[Any]:
        """Return the conditions for the rows of the table that has the column `time`."""
        column, epoch = time.table.c, date(1970, 1, 1)
        return [
            not self.site or column.site == site_name(self.site),
            not self.revision or column.revision == self.revision,
            not self.since or time >= (self.since - epoch).days * DAY,
            not self.until or time < ((self.until - epoch).days + 1) * DAY,
        ]


class PageQuery(Selection):
    """Which rows to list."""

    state: Literal["unreviewed", "reviewed", "drawn"] | None = Field(
        default=None, description="`drawn` gives the unreviewed slides of random draws."
    )
    job: SlideName | None = Field(default=None, description="The job that last scored them.")
    find: SlideName | None = Field(default=None, description="Part of an id or of a path.")
    order: Literal["rank", "reverse", "random"] = "rank"
    after: str | None = Field(default=None, pattern=ROW_ID, description="The row to go on from.")
    limit: int = Field(default=100, ge=1, le=1000)


class Page(BaseModel):
    """Each revision's slides together, the newest revision and the most suspicious slide first."""

    slides: list[ListedSlide]
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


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


def listed(row: Any) -> ListedSlide:
    """Read a row of the table."""
    review = row.diagnosis and Review(
        diagnosis=row.diagnosis, by=row.reviewed_by, time=row.reviewed_at, note=row.note
    )
    scored_at = datetime.fromtimestamp(row.scored_at, UTC).isoformat(timespec="seconds")
    return ListedSlide(**json.loads(row.entry) | {"scored_at": scored_at, "review": review})


class WorklistTable:
    """The worklist in the state. Each method blocks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, slide: ListedSlide, owner: str | None) -> None:
        """Add a row, or renew all but its age. It keeps its slide's review and patient ids.

        Those may have come with another key, so a slide that two keys have sent is neither's own.
        """
        same, score = digest(slide.folder) if slide.folder else slide.id, slide.slide_score
        of_slide = sa.select(WORKLIST).where(_ROW.slide_hash == same)
        with self._store.transaction(write=True) as connection:
            twins = connection.execute(of_slide.order_by(_ROW.revision_rank.desc())).all()
            ids = [id for row in [*map(listed, twins), slide] for id in _patients(row)]
            patient = ids[-1] if ids else None
            earlier = sorted({id for id in ids if id != patient})
            slide = replace(slide, patient=patient, earlier_patients=earlier, review=None)
            values = {
                **{name: getattr(slide, name) for name in ("job", "site", "revision")},
                "revision_rank": note_revision(connection, slide.revision),
                "rank": _UNSCORED_RANKS[slide.quality] if score is None else -score,
                "verdict": "unusable" if score is None else _VERDICTS[slide.is_anomaly],
                "names": _searchable(" ".join([*_patients(slide), slide.slide, slide.path])),
                "entry": json.dumps(vars(slide)),
                "owner": owner if all(twin.owner == owner for twin in twins) else None,
            }
            if connection.execute(_UPDATE.where(_ROW.id == slide.id).values(values)).rowcount:
                return
            values |= {"id": slide.id, "slide_hash": same, "is_reviewed": False}
            values |= {name: getattr(twin, name) for twin in twins for name in _REVIEW}
            values["scored_at"] = datetime.fromisoformat(str(slide.scored_at)).timestamp()
            connection.execute(sa.insert(WORKLIST).values(values))

    def find(self, id: str, owner: str | None = None) -> ListedSlide | None:
        """Return one row, if it is `owner`'s or that is None."""
        query = sa.select(WORKLIST).where(_ROW.id == id, _of(owner))
        with self._store.transaction() as connection:
            return next(map(listed, connection.execute(query).all()), None)

    def page(self, asked: PageQuery, owner: str | None = None) -> Page:
        """Return rows in the order of an index, so that a page costs the same in any worklist."""
        wanted: list[Any] = [
            *asked.where(),
            _of(owner),
            not asked.job or _ROW.job == asked.job,
            not asked.state or _ROW.is_reviewed == (asked.state == "reviewed"),
            asked.state != "drawn" or _IS_DRAWN,
            asked.order != "random" or OF_WHOLE_DAY,
            not asked.find or _ROW.names.contains(_searchable(asked.find), autoescape=True),
        ]
        with self._store.transaction() as connection:
            if asked.after:
                last = connection.execute(sa.select(*_ORDER).where(_ROW.id == asked.after)).first()
                if last is None:
                    raise NotFound("The slide to go on from is no longer in the worklist.")
                place, mark = sa.tuple_(*_ORDER), sa.tuple_(*last)
                wanted.append(place < mark if asked.order == "reverse" else place > mark)
            query = sa.select(WORKLIST).where(*wanted).order_by(*_ORDERS[asked.order])
            rows = list(map(listed, connection.execute(query.limit(asked.limit + 1))))
        has_more = len(rows) > asked.limit and asked.order != "random"
        return Page(slides=rows[: asked.limit], next=rows[-2].id if has_more else None)

    def backlog(self, owner: str | None = None) -> list[Backlog]:
        """Count the slides that wait for review."""
        group = _ROW.site, _ROW.verdict
        query = sa.select(*group, sa.func.count(), sa.func.count(_ROW.draw))
        query = query.add_columns(sa.func.min(_ROW.scored_at)).group_by(*group).order_by(*group)
        with self._store.transaction() as connection:
            rows = connection.execute(query.where(IS_WAITING, _of(owner)))
            return [Backlog(**dict(zip(Backlog.model_fields, row, strict=True))) for row in rows]

    def review(self, id: str, diagnosis: Diagnosis | None, by: str, note: str = "") -> None:
        """Record the diagnosis of a row's slide, or withdraw it with None."""
        same = sa.select(_ROW.slide_hash).where(_ROW.id == id).scalar_subquery()
        with self._store.transaction(write=True) as connection:
            given = [diagnosis, by, self._store.now(connection), note] if diagnosis else [None] * 4
            values = dict(zip(_REVIEW, [bool(diagnosis), *given], strict=True))
            connection.execute(_UPDATE.where(_ROW.slide_hash == same).values(values))

    def draw(self, wanted: Selection, size: int) -> list[str]:
        """Draw slides at random, reviewed or not: those still waiting are the less suspicious."""
        unfinished = sa.exists().where(*Selection(site=wanted.site).where(), IS_WAITING, _IS_DRAWN)
        query = sa.select(_ROW.id).where(*wanted.where(), IS_JUDGED, OF_WHOLE_DAY, ~_IS_DRAWN)
        with self._store.transaction(write=True) as connection:
            if connection.scalar(sa.select(unfinished)):
                raise Conflict("The last draw has slides left to review. Finish it first.")
            ids = list(connection.scalars(query.order_by(sa.func.random()).limit(size)))
            connection.execute(_UPDATE.where(_ROW.id.in_(ids)).values(draw=uuid.uuid4().hex))
        return ids

    def expired(self, days: float) -> list[str]:
        """Return some of the rows that were both scored and reviewed more than `days` ago."""
        with self._store.transaction() as connection:
            limit = self._store.now(connection) - days * DAY
            query = sa.select(_ROW.id).where(_ROW.scored_at < limit, _ROW.reviewed_at < limit)
            return list(connection.scalars(query.limit(500)))

    def delete(self, ids: Collection[str]) -> None:
        """Delete rows. What is left of their days and draws is no fair sample any more.

        The highest scores are reviewed first, and so are the first to expire.
        """
        lost = sa.select(_ROW.site, _ROW.scored_at, _ROW.draw).where(_ROW.id.in_(ids), IS_JUDGED)
        with self._store.transaction(write=True) as connection:
            rows = connection.execute(lost).all()
            for site, day in {(row.site, row.scored_at // DAY * DAY) for row in rows}:
                of_day = _ROW.site == site, _ROW.scored_at >= day, _ROW.scored_at < day + DAY
                connection.execute(_UPDATE.where(*of_day).values(is_remnant=True))
            if draws := {row.draw for row in rows if row.draw}:
                connection.execute(_UPDATE.where(_ROW.draw.in_(draws)).values(draw=None))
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


def _patients(slide: ListedSlide) -> list[str]:
    return [*slide.earlier_patients, *filter(None, [slide.patient])]


def _of(owner: str | None) -> Any:
    return owner is None or _ROW.owner == owner


def _searchable(text: str) -> str:
    """Escaped a letter at a time, so that a part of the text is a part of the result."""
    return text.casefold().encode("unicode_escape").decode()
