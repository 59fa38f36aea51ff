"""Reviewers' labels in the state store."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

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


def read_reviews(store: Store, **wanted: str | None) -> list[Review]:
    """Return the reviews, oldest first, whose fields equal the values that are not None."""
    query = sa.select(*(FEEDBACK.c[field.name] for field in fields(Review)))
    query = query.filter_by(**{name: value for name, value in wanted.items() if value is not None})
    with store.transaction() as connection:
        rows = connection.execute(query.order_by(FEEDBACK.c.time, FEEDBACK.c.id)).all()
    return [Review(*row) for row in rows]
