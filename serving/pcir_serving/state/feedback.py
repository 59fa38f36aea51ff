"""Patches' labels and slides' diagnoses in the state, each with how it came to be reviewed."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, NamedTuple, get_args

import sqlalchemy as sa

from pcir.parallel import batched
from pcir_serving.errors import InvalidParameter
from pcir_serving.state.revisions import promised_rates
from pcir_serving.state.schema import FEEDBACK, WORKLIST
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import (
    DAY,
    IS_JUDGED,
    IS_WAITING,
    ListedSlide,
    WorklistFilter,
    in_period,
    listed,
)

Sampling = Literal["selected", "random", "complete"]


@dataclass(frozen=True, slots=True)
class Label:
    """A reviewer's label for one patch, beside the verdict that a revision gave it."""

    revision: str
    site: str
    path: str
    slide: str | None
    patient: str | None
    label: bool
    is_anomaly: bool
    sampling: Sampling
    mpp: float | None
    image_id: str | None

    @property
    def id(self) -> str:
        """Identifies the verdict, so that a second label for it replaces the first."""
        parts = [self.revision, self.site, self.patient, self.slide, self.path]
        parts += [self.image_id] if self.image_id else []
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def after(self, earlier: "Label | None") -> "Label":
        """Saying the same again leaves a patch in its sample. A correction was chosen, so no."""
        if earlier and earlier.label == self.label and self.sampling == "selected":
            return replace(self, sampling=earlier.sampling)
        return self


class Count(NamedTuple):
    """How many patches or slides are alike in all of these.

    Attributes:
        unit: A patch's patient, or else its slide. None where each stands alone.
    """

    site: str
    revision: str
    sampling: Sampling
    promised_rate: float | None
    unit: str | None
    label: bool
    is_anomaly: bool
    number: int


def sampled_as(sampling: Sampling | None) -> Collection[Sampling]:
    """Return what a filter takes. A period reviewed in full is as fair as a random draw."""
    if sampling == "random":
        return "random", "complete"
    return [sampling] if sampling else get_args(Sampling)


def add_labels(store: Store, labels: Sequence[Label], sites: Collection[str], limit: int) -> int:
    """Store all the labels or none, and return how many replaced an earlier one.

    Beyond `sites`, at most `limit` may have labels, since each is a series of the metrics.
    """
    replaced = 0
    with store.transaction(write=True) as connection:
        known = {*connection.scalars(sa.select(FEEDBACK.c.site).distinct()), *sites}
        if (new := {label.site for label in labels} - known) and (
            len((known | new).difference(sites)) > limit
        ):
            raise InvalidParameter(f"That would make over {limit} sites with labels, the limit.")
        now, rates = store.now(connection), promised_rates(connection)
        for batch in batched({label.id: label for label in labels}.values(), 500):
            same = FEEDBACK.c.id.in_([label.id for label in batch])
            earlier = {label.id: label for label in _labels(connection, same)}
            rows = [
                asdict(label.after(earlier.get(label.id)))
                | {"id": label.id, "time": now, "promised_rate": rates.get(label.revision)}
                for label in batch
            ]
            connection.execute(sa.delete(FEEDBACK).where(same))
            connection.execute(sa.insert(FEEDBACK), rows)
            replaced += len(earlier)
    return replaced


def withdraw_label(store: Store, id: str) -> Label | None:
    """Delete a label, and return it."""
    with store.transaction(write=True) as connection:
        found = _labels(connection, FEEDBACK.c.id == id)
        connection.execute(sa.delete(FEEDBACK).where(FEEDBACK.c.id == id))
    return next(iter(found), None)


def read_labels(store: Store, wanted: WorklistFilter, slide: str | None = None) -> list[Label]:
    """Return the labels of a site, revision and period, or only a slide's, oldest first."""
    with store.transaction() as connection:
        return _labels(connection, *_conditions(wanted), not slide or FEEDBACK.c.slide == slide)


def count_labels(store: Store, wanted: WorklistFilter) -> list[Count]:
    """Count the labels in the database, since every scrape of the metrics needs their rates."""
    column = FEEDBACK.c
    group = column.site, column.revision, column.sampling, column.promised_rate
    alike = *group, sa.func.coalesce(column.patient, column.slide), column.label, column.is_anomaly
    query = sa.select(*alike, sa.func.count()).where(*_conditions(wanted))
    with store.transaction() as connection:
        return [Count(*row) for row in connection.execute(query.group_by(*alike).order_by(*alike))]


def read_diagnoses(store: Store, wanted: WorklistFilter) -> list[tuple[ListedSlide, Sampling]]:
    """Return the slides that have a score and a diagnosis, oldest first."""
    with store.transaction() as connection:
        rows = connection.execute(_diagnosed(connection, wanted).order_by(WORKLIST.c.scored_at))
        return [(listed(row), row.sampling) for row in rows]


def count_diagnoses(store: Store, wanted: WorklistFilter) -> list[Count]:
    """Count the slides that have both a verdict and a diagnosis."""
    with store.transaction() as connection:
        row, rates = _diagnosed(connection, wanted).subquery().c, promised_rates(connection)
        alike = row.site, row.revision, row.sampling, row.diagnosis, row.verdict
        query = sa.select(*alike, sa.func.count()).where(row.verdict != "none").group_by(*alike)
        rows = connection.execute(query.order_by(*alike)).all()
    return [
        Count(site, revision, how, rates[revision], None, was == "anomalous", said == "flagged", n)
        for site, revision, how, was, said, n in rows
    ]


def _diagnosed(connection: sa.Connection, wanted: WorklistFilter) -> sa.Select[Any]:
    """Reviewers start with the highest scores, so an unfinished day or draw is no fair sample.

    Nor is a finished day after an unfinished one, which may be finished because all was flagged.
    """
    row, chosen = WORKLIST.c, [*wanted.conditions(), IS_JUDGED]
    gaps = sa.select(row.site, sa.func.min(row.scored_at)).where(*chosen, IS_WAITING)
    unfinished = [
        (row.site == site) & (row.scored_at >= time - time % DAY)
        for site, time in connection.execute(gaps.group_by(row.site))
    ]
    open_draws = connection.scalars(sa.select(row.draw).where(IS_WAITING).distinct())
    sampling = sa.case(
        (~sa.or_(sa.false(), *unfinished), "complete"),
        (row.draw.is_not(None) & row.draw.not_in(list(filter(None, open_draws))), "random"),
        else_="selected",
    )
    query = sa.select(WORKLIST, sampling.label("sampling"))
    return query.where(*chosen, row.diagnosis.in_(["normal", "anomalous"]))


def _labels(connection: sa.Connection, *conditions: Any) -> list[Label]:
    query = sa.select(*(FEEDBACK.c[field.name] for field in fields(Label))).where(*conditions)
    rows = connection.execute(query.order_by(FEEDBACK.c.time, FEEDBACK.c.id))
    return [Label(*row) for row in rows]


def _conditions(wanted: WorklistFilter) -> list[Any]:
    return [
        not wanted.site or FEEDBACK.c.site == wanted.site,
        not wanted.revision or FEEDBACK.c.revision == wanted.revision,
        *in_period(FEEDBACK.c.time, wanted.since, wanted.until),
    ]
