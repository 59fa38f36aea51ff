"""Jobs in the store. A worker holds one by a lease, which any other may take once it runs out."""

import json
import uuid
from dataclasses import asdict
from typing import Any, NamedTuple

import sqlalchemy as sa

from pcir.batch import BatchSummary
from pcir_serving.errors import TooManyJobs
from pcir_serving.schemas import Job, JobRequest
from pcir_serving.settings import Settings
from pcir_serving.state.schema import JOBS
from pcir_serving.state.store import Store

UNFINISHED = ("queued", "running")
# A job may be what kills its worker, and must not take each of the others down in turn for ever.
MAX_LAPSES = 3
_UNATTENDED_SECONDS = 5  # Several times what an idle worker takes to claim a job.

_IS_UNFINISHED = JOBS.c.state.in_(UNFINISHED)


class Lease(NamedTuple):
    job: str
    holder: str
    order: JobRequest


class JobTable:
    """Each method blocks."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def check_room(self) -> None:
        with self._store.transaction() as connection:
            self._check_room(connection)

    def add(self, job: str, order: JobRequest, model: str) -> Job:
        with self._store.transaction(write=True) as connection:
            self._check_room(connection)
            added = sa.insert(JOBS).values(
                id=job,
                state="queued",
                model=model,
                created=self._store.now(connection),
                request=order.model_dump_json(),
                done=0,
                lapses=0,
            )
            return _job(connection.execute(added.returning(JOBS)).one())

    def find(self, job: str) -> Job | None:
        with self._store.transaction() as connection:
            row = connection.execute(sa.select(JOBS).where(JOBS.c.id == job)).first()
        return _job(row) if row else None

    def newest_first(self) -> list[Job]:
        with self._store.transaction() as connection:
            rows = connection.execute(sa.select(JOBS).order_by(JOBS.c.created.desc())).all()
        return list(map(_job, rows))

    def states(self) -> dict[str, str]:
        with self._store.transaction() as connection:
            rows = connection.execute(sa.select(JOBS.c.id, JOBS.c.state))
            return {row.id: row.state for row in rows}

    def cancel(self, job: str, *, purge: bool) -> Job | None:
        """A job that has ended stays as it is, unless it is purged."""
        ours = JOBS.c.id == job
        with self._store.transaction(write=True) as connection:
            self._end(connection, ours & _IS_UNFINISHED, state="cancelled")
            row = connection.execute(sa.select(JOBS).where(ours)).first()
            if purge:
                connection.execute(sa.delete(JOBS).where(ours))
        return _job(row) if row else None

    def claim(self, model: str) -> Lease | None:
        """The oldest job that nobody holds.

        Servers of different models may share a store, as they do by default on one machine. So a
        job for another model is left for as long as somebody is working with that model.
        """
        with self._store.transaction() as connection:  # An idle worker takes no write lock.
            if not self._next(connection, model):
                return None
        with self._store.transaction(write=True) as connection:
            while row := self._next(connection, model):
                ours, lapses = JOBS.c.id == row.id, row.lapses + (row.state == "running")
                if lapses >= MAX_LAPSES:
                    message = f"Its worker died {lapses} times at one place. Is memory short?"
                    self._end(connection, ours, state="failed", message=message)
                    continue
                lease = Lease(row.id, uuid.uuid4().hex, JobRequest.model_validate_json(row.request))
                taken = sa.update(JOBS).where(ours)
                connection.execute(
                    taken.values(
                        state="running",
                        holder=lease.holder,
                        held_until=self._expiry(connection),
                        lapses=lapses,
                        model=model,
                        done=row.done if row.model == model else 0,
                    )
                )
                return lease
        return None

    def renew(self, lease: Lease, done: int, total: int | None) -> bool:
        """False if the job was cancelled, or has gone to another worker."""
        is_further = JOBS.c.done < done  # A resumed run counts up from zero again.
        with self._store.transaction(write=True) as connection:
            change = sa.update(JOBS).values(
                held_until=self._expiry(connection),
                done=sa.case((is_further, done), else_=JOBS.c.done),
                lapses=sa.case((is_further, 0), else_=JOBS.c.lapses),
                total=JOBS.c.total if total is None else total,
            )
            return connection.execute(change.where(_held(lease))).rowcount > 0

    def settle(self, lease: Lease, outcome: BatchSummary | str | None) -> None:
        """End the job with its summary or the reason why it failed. None gives it back."""
        with self._store.transaction(write=True) as connection:
            if outcome is None:
                given_back = sa.update(JOBS).where(_held(lease))
                now = self._store.now(connection)
                connection.execute(given_back.values(state="queued", held_until=now))
            elif isinstance(outcome, str):
                # It may quote a file's name, and PostgreSQL takes only clean text.
                message = outcome.encode(errors="replace").decode().replace("\0", "?")[:2000]
                self._end(connection, _held(lease), state="failed", message=message)
            else:
                facts = {"done": outcome.rows, "total": outcome.rows}
                summary = json.dumps(asdict(outcome))
                self._end(connection, _held(lease), state="done", summary=summary, **facts)

    def _end(self, connection: sa.Connection, which: sa.ColumnElement[bool], **facts: Any) -> None:
        now = self._store.now(connection)
        connection.execute(sa.update(JOBS).where(which).values(ended=now, held_until=now, **facts))
        latest = sa.select(JOBS.c.id).where(~_IS_UNFINISHED).order_by(JOBS.c.ended.desc())
        kept = latest.limit(self._settings.max_ended_jobs)
        connection.execute(sa.delete(JOBS).where(~_IS_UNFINISHED, JOBS.c.id.not_in(kept)))

    def _next(self, connection: sa.Connection, model: str) -> Any:
        now = self._store.now(connection)
        is_free = (JOBS.c.state == "queued") | (JOBS.c.held_until < now)
        last_sign = sa.func.coalesce(JOBS.c.held_until, JOBS.c.created)
        attended = sa.select(JOBS.c.model).where(last_sign > now - _UNATTENDED_SECONDS)
        is_ours = (JOBS.c.model == model) | JOBS.c.model.not_in(attended.correlate(None))
        query = sa.select(JOBS).where(_IS_UNFINISHED, is_free, is_ours).order_by(JOBS.c.created)
        return connection.execute(query.limit(1)).first()

    def _expiry(self, connection: sa.Connection) -> float:
        return self._store.now(connection) + self._settings.job_lease_seconds

    def _check_room(self, connection: sa.Connection) -> None:
        count = connection.scalar(sa.select(sa.func.count()).where(_IS_UNFINISHED)) or 0
        if count >= self._settings.max_jobs:
            raise TooManyJobs(
                f"{count} jobs are queued or running, which is the limit. Wait, or cancel one."
            )


def _held(lease: Lease) -> sa.ColumnElement[bool]:
    return (JOBS.c.id == lease.job) & (JOBS.c.holder == lease.holder) & (JOBS.c.state == "running")


def _job(row: Any) -> Job:
    summary = row.summary and json.loads(row.summary)
    return Job.model_validate({**row._asdict(), "summary": summary})
