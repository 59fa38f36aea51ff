"""Reviewers' labels in the state store."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal, NamedTuple

import sqlalchemy as sa

from pcir.parallel import batched
from pcir_serving.state.schema import FEEDBACK
from pcir_serving.state.store import Store

Sampling = Literal["selected", "random"]


@dataclass(frozen=True, slots=True)
class Review:
    """A reviewer's label for one patch, beside the verdict that a revision gave it."""

    revision: str
    site: str
    path: str
    slide: str | None
    patient: str | None
    label: bool
    is_anomaly: bool
    sampling: Sampling
    promised_rate: float | None

    @property
    def id(self) -> str:
        """Identifies the verdict, so that a second label for it replaces the first."""
        parts = [self.revision, self.site, self.patient, self.slide, self.path]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class ReviewFilter(NamedTuple):
    """Which reviews are wanted. A field that is None matches any."""

    site: str | None = None
    revision: str | None = None
    sampling: Sampling | None = None


class ReviewCount(NamedTuple):
    """How many reviews are alike in all of these.

    Attributes:
        unit: The patient, or else the slide, or None if neither is known.
    """

    site: str
    revision: str
    sampling: Sampling
    promised_rate: float | None
    unit: str | None
    label: bool
    is_anomaly: bool
    patches: int


def add_reviews(store: Store, reviews: Sequence[Review]) -> int:
    """Store all the reviews or none, and return how many replaced an earlier one."""
    replaced = 0
    with store.transaction(write=True) as connection:
        now = store.now(connection)
        for batch in batched({review.id: review for review in reviews}.values(), 500):
            same = FEEDBACK.c.id.in_([review.id for review in batch])
            earlier = {row.id: row for row in connection.execute(sa.select(FEEDBACK).where(same))}
            rows = [asdict(review) | {"id": review.id, "time": now} for review in batch]
            for row in rows:
                # Correcting a label changes neither how its patch was drawn nor the promise.
                if first := earlier.get(row["id"]):
                    row["promised_rate"] = row["promised_rate"] or first.promised_rate
                    row["sampling"] = "random" if first.sampling == "random" else row["sampling"]
            connection.execute(sa.delete(FEEDBACK).where(same))
            connection.execute(sa.insert(FEEDBACK), rows)
            replaced += len(earlier)
    return replaced


def read_reviews(store: Store, wanted: ReviewFilter) -> list[Review]:
    """Return the reviews, oldest first."""
    query = sa.select(*(FEEDBACK.c[field.name] for field in fields(Review)))
    query = query.where(*_conditions(wanted)).order_by(FEEDBACK.c.time, FEEDBACK.c.id)
    with store.transaction() as connection:
        return [Review(*row) for row in connection.execute(query)]


def count_reviews(store: Store, wanted: ReviewFilter) -> list[ReviewCount]:
    """Count the reviews in the database, since every scrape of the metrics needs their rates."""
    column = FEEDBACK.c
    group = column.site, column.revision, column.sampling, column.promised_rate
    alike = *group, sa.func.coalesce(column.patient, column.slide), column.label, column.is_anomaly
    query = sa.select(*alike, sa.func.count()).where(*_conditions(wanted))
    with store.transaction() as connection:
        rows = connection.execute(query.group_by(*alike).order_by(*alike))
        return [ReviewCount(*row) for row in rows]


def _conditions(wanted: ReviewFilter) -> list[sa.ColumnElement[bool]]:
    return [FEEDBACK.c[name] == value for name, value in wanted._asdict().items() if value]
