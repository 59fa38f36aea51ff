"""Patches' labels and slides' diagnoses in the state, each with how it came to be reviewed."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import sqlalchemy as sa
from pydantic import BaseModel, Field, field_validator

from pcir.data import meaning, site_name
from pcir.parallel import batched
from pcir.scorer import Scorer
from pcir_serving.errors import InvalidParameter
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state import worklist
from pcir_serving.state.history import note_revision
from pcir_serving.state.schema import FEEDBACK, REVISIONS, WORKLIST
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import DAY, IS_JUDGED, IS_WAITING, ListedSlide, Selection

Sampling = Literal["selected", "random", "complete"]


class Label(BaseModel, extra="forbid", allow_inf_nan=False):
    """A reviewer's label for a patch or a tile. It says nothing of the slide's diagnosis."""

    path: str = Field(
        pattern=r"^[^\x00-\x1f\x7f]{1,4096}$",
        description="Your own path or URL for the patch, or SLIDE#xywh=X,Y,W,H for a tile.",
    )
    label: bool = Field(description="True for anomalous. A manifest's label words also work.")
    is_anomaly: bool = Field(description="The verdict that the patch was given.")
    site: SiteName = ""
    slide: SlideName | None = None
    patient: SlideName | None = None
    revision: str | None = Field(
        default=None, pattern=worklist.REVISION, description="Needed once two have been served."
    )
    sampling: Literal["selected", "random"] = Field(
        default="selected", description="`random` if it was drawn without regard to its verdict."
    )
    mpp: float | None = Field(
        default=None, gt=0, description="The file's µm per pixel. A patch's default is the model's."
    )
    image_id: SlideName | None = Field(
        default=None, description="Tells apart files of one path. For a tile, its worklist row."
    )

    @field_validator("label", mode="before")
    @classmethod
    def _read_label_word(cls, label: Any) -> Any:
        if isinstance(label, str) and (label := meaning(label)) is None:
            raise ValueError("it is neither normal nor anomalous. Use true/false or normal/tumor")
        return label

    @property
    def id(self) -> str:
        """Identifies the verdict, so that a second label for it replaces the first."""
        parts = [self.revision, self.site, self.patient, self.slide, self.path]
        parts += [self.image_id] if self.image_id else []
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def after(self, earlier: Self | None) -> Self:
        """Saying the same again leaves a patch in its sample. A correction takes it out."""
        if earlier and earlier.label == self.label and self.sampling == "selected":
            return self.model_copy(update={"sampling": earlier.sampling})
        return self


class Count(NamedTuple):
    """How many patches or slides are alike in all of these."""

    site: str
    revision: str
    sampling: Sampling
    promised_rate: float | None
    unit: str | None  # A patch's patient, or else its slide. None where each stands alone.
    label: bool
    is_anomaly: bool
    number: int


def add_labels(store: Store, labels: Sequence[Label], scorer: Scorer, limit: int) -> int:
    """Fill in the labels' defaults, store all or none, and return how many replaced another.

    Beyond the bundle's sites, at most `limit` may have labels, since each is a series of metrics.
    """
    replaced, bundle, sites = 0, scorer.bundle, scorer.bundle.calibration.sites
    with store.transaction(write=True) as connection:
        note_revision(connection, bundle.revision, scorer.false_alarm_rate)
        now, rates = store.now(connection), _promised_rates(connection)
        if len(rates) > 1 and not all(label.revision for label in labels):
            raise InvalidParameter(
                f"{len(rates)} revisions have been served, so each label needs the `revision` that "
                "gave its verdict. It is in the answer that held the verdict."
            )
        for label in labels:
            label.site, label.revision = site_name(label.site), label.revision or bundle.revision
            label.slide, label.patient = label.slide or None, label.patient or None
            if "#xywh=" not in label.path and label.revision == bundle.revision:
                label.mpp = label.mpp or bundle.metadata.mpp
        known = {*connection.scalars(sa.select(FEEDBACK.c.site).distinct()), *sites}
        if (new := {label.site for label in labels} - known) and (
            len((known | new).difference(sites)) > limit
        ):
            raise InvalidParameter(f"That would make over {limit} sites with labels, the limit.")
        for batch in batched({label.id: label for label in labels}.values(), 500):
            same = FEEDBACK.c.id.in_([label.id for label in batch])
            earlier = {label.id: label for label in _labels(connection, same)}
            rows = [
                dict(label.after(earlier.get(label.id)))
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


def read_labels(store: Store, wanted: Selection, slide: str | None = None) -> list[Label]:
    """Return the labels of a site, revision and period, or only a slide's, oldest first."""
    with store.transaction() as connection:
        return _labels(
            connection, *wanted.where(FEEDBACK.c.time), not slide or FEEDBACK.c.slide == slide
        )


def count_labels(store: Store, wanted: Selection) -> list[Count]:
    """Count the labels in the database, since every scrape of the metrics needs their rates."""
    column = FEEDBACK.c
    group = column.site, column.revision, column.sampling, column.promised_rate
    alike = *group, sa.func.coalesce(column.patient, column.slide), column.label, column.is_anomaly
    query = sa.select(*alike, sa.func.count()).where(*wanted.where(FEEDBACK.c.time))
    with store.transaction() as connection:
        return [Count(*row) for row in connection.execute(query.group_by(*alike).order_by(*alike))]


def read_diagnoses(store: Store, wanted: Selection) -> list[tuple[ListedSlide, Sampling]]:
    """Return the slides that have a score and a diagnosis, oldest first."""
    with store.transaction() as connection:
        rows = connection.execute(_diagnosed(connection, wanted).order_by(WORKLIST.c.scored_at))
        return [(worklist.listed(row), row.sampling) for row in rows]


def count_diagnoses(store: Store, wanted: Selection) -> list[Count]:
    """Count the slides that have both a verdict and a diagnosis."""
    with store.transaction() as connection:
        row, rates = _diagnosed(connection, wanted).subquery().c, _promised_rates(connection)
        alike = row.site, row.revision, row.sampling, row.diagnosis, row.verdict
        query = sa.select(*alike, sa.func.count()).where(row.verdict != "none").group_by(*alike)
        rows = connection.execute(query.order_by(*alike)).all()
    return [
        Count(site, revision, how, rates[revision], None, was == "anomalous", said == "flagged", n)
        for site, revision, how, was, said, n in rows
    ]


def _diagnosed(connection: sa.Connection, wanted: Selection) -> sa.Select[Any]:
    """Reviewers start with the highest scores, so an unfinished day or draw is no fair sample.

    Nor is a finished day after an unfinished one, which may be finished because all was flagged.
    """
    row, chosen = WORKLIST.c, [*wanted.where(), IS_JUDGED]
    gaps = sa.select(row.site, sa.func.min(row.scored_at)).where(*chosen, IS_WAITING)
    unfinished = [
        (row.site == site) & (row.scored_at >= time - time % DAY)
        for site, time in connection.execute(gaps.group_by(row.site))
    ]
    open_draws = connection.scalars(sa.select(row.draw).where(IS_WAITING).distinct())
    sampling = sa.case(
        (worklist.OF_WHOLE_DAY & ~sa.or_(sa.false(), *unfinished), "complete"),
        (row.draw.is_not(None) & row.draw.not_in(list(filter(None, open_draws))), "random"),
        else_="selected",
    )
    query = sa.select(WORKLIST, sampling.label("sampling"))
    return query.where(*chosen, row.diagnosis.in_(["normal", "anomalous"]))


def _labels(connection: sa.Connection, *conditions: Any) -> list[Label]:
    query = sa.select(*(FEEDBACK.c[name] for name in Label.model_fields)).where(*conditions)
    rows = connection.execute(query.order_by(FEEDBACK.c.time, FEEDBACK.c.id))
    return [Label.model_construct(**row) for row in rows.mappings()]


def _promised_rates(connection: sa.Connection) -> dict[str | None, float | None]:
    return {row.revision: row.promised_rate for row in connection.execute(sa.select(REVISIONS))}
