"""Jobs in the state. A worker holds one by a lease, which another may take once it expires."""

import hashlib
import json
import uuid
from threading import Event
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from pcir.batch import BatchSummary
from pcir.bundle import Bundle
from pcir_serving.errors import TooManyJobs
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.schemas import UNFINISHED, DataReport, Job, JobRequest, SlidesSummary
from pcir_serving.monitoring import metrics
from pcir_serving.settings import Settings
from pcir_serving.state.schema import JOBS
from pcir_serving.state.store import Store

# A summary if the job is done, the reason if it failed, and None if it can be resumed.
Outcome = BatchSummary | SlidesSummary | str | None

# A job may be what kills its worker, and must not take each of the others down in turn for ever.
MAX_EXPIRIES = 3
_UNATTENDED_SECONDS = 5  # Several times what an idle worker takes to claim a job.
_CENTURY_HOURS = 876_000  # Any longer might not be a date.
_IS_UNFINISHED = JOBS.c.state.in_(UNFINISHED)


class Lease(NamedTuple):
    """One worker's hold on a job."""

    job: Job
    holder: str
    request: JobRequest


class Progress(NamedTuple):
    """How far an attempt at a job has come."""

    done: int = 0
    total: int | None = None
    data: DataReport | None = None


class JobTable:
    """The jobs of every server that shares the state. Each method blocks."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        served_as = f"{settings.bundle!a} {settings.false_alarm_rate}"
        self._served_as = hashlib.sha256(served_as.encode()).hexdigest()[:16]

    def check_room(self) -> None:
        """Raise `TooManyJobs` if the queue is full."""
        if (count := len(self.oldest_first(_IS_UNFINISHED))) >= self._settings.max_jobs:
            raise TooManyJobs(
                f"{count} jobs are queued or running, which is the limit. Wait, or cancel one."
            )

    def add(
        self, job: str, owner: str, request: JobRequest, bundle: Bundle, withdrawn: Event
    ) -> Job:
        """Queue a job, unless its caller gave up and set `withdrawn` while the state was locked."""
        with self._store.transaction(write=True) as connection:
            if withdrawn.is_set():
                raise TimeoutError
            self.check_room()
            added = sa.insert(JOBS).values(
                id=job,
                state="queued",
                owner=owner,
                created=self._store.now(connection),
                request=request.model_dump_json(),
                done=0,
                expiries=0,
                **self._scored_by(bundle),
            )
            connection.execute(added)
            [row] = _rows(connection, JOBS.c.id == job)
        if withdrawn.is_set():  # The commit itself was slow.
            self.cancel(job, purge=True)
        return _job(row)

    def find(self, job: str) -> Job | None:
        """Return one job."""
        return next(iter(self.oldest_first(JOBS.c.id == job)), None)

    def oldest_first(self, *conditions: sa.ColumnElement[bool], brief: bool = False) -> list[Job]:
        """List jobs. `brief` leaves out their summaries, which are slow to read."""
        with self._store.transaction() as connection:
            return list(map(_job, _rows(connection, *conditions, brief=brief)))

    def cancel(self, job: str, *, purge: bool) -> Job | None:
        """Cancel a job that has not ended. `purge` also deletes any job's record."""
        this = JOBS.c.id == job
        with self._store.transaction(write=True) as connection:
            self._end(connection, this & _IS_UNFINISHED, state="cancelled")
            rows = _rows(connection, this)
            if purge:
                connection.execute(sa.delete(JOBS).where(this))
        return next(map(_job, rows), None)

    def unlisted(self) -> list[Job]:
        """List the jobs that are done, and may have slides that the worklist lacks."""
        return self.oldest_first(JOBS.c.state == "done", JOBS.c.is_listed.is_(None), brief=True)

    def mark_listed(self, job: str) -> None:
        """Note that the worklist has all of a job's slides, so that the job may be pruned."""
        with self._store.transaction(write=True) as connection:
            connection.execute(sa.update(JOBS).where(JOBS.c.id == job).values(is_listed=True))

    def prune(self) -> list[str]:
        """Delete the records of the oldest ended jobs past the limit, and return their ids."""
        ended = self.oldest_first(JOBS.c.is_listed | (JOBS.c.state != "done"), brief=True)
        ended = [job for job in ended if not job.needs_upload]
        ended.sort(key=lambda job: job.ended or job.created, reverse=True)
        if surplus := [job.id for job in ended[self._settings.max_ended_jobs :]]:
            with self._store.transaction(write=True) as connection:
                connection.execute(sa.delete(JOBS).where(JOBS.c.id.in_(surplus)))
        return surplus

    def claim(self, bundle: Bundle) -> Lease | None:
        """Take the oldest job that nobody holds and that this server may score."""
        with self._store.transaction() as connection:  # An idle worker takes no write lock.
            if not self._next(connection, bundle):
                return None
        with self._store.transaction(write=True) as connection:
            while row := self._next(connection, bundle):
                this, expiries = JOBS.c.id == row.id, row.expiries + (row.state == "running")
                if expiries >= MAX_EXPIRIES:
                    message = f"Its worker died {expiries} times at one place. Is memory short?"
                    self._end(connection, this, state="failed", message=message)
                    continue
                request = JobRequest.model_validate_json(row.request)
                lease = Lease(_job(row), uuid.uuid4().hex, request)
                taken = sa.update(JOBS).values(
                    state="running",
                    holder=lease.holder,
                    held_until=self._store.now(connection) + self._settings.job_lease_seconds,
                    expiries=expiries,
                    done=row.done if row.revision == bundle.revision else 0,
                    **self._scored_by(bundle),
                )
                connection.execute(taken.where(this))
                return lease
        return None

    def renew(self, lease: Lease, progress: Progress) -> bool:
        """Extend a lease. False if the job was cancelled, or has gone to another worker."""
        is_further = JOBS.c.done < progress.done  # A resumed run counts up from zero again.
        with self._store.transaction(write=True) as connection:
            change = sa.update(JOBS).values(
                held_until=self._store.now(connection) + self._settings.job_lease_seconds,
                done=sa.case((is_further, progress.done), else_=JOBS.c.done),
                expiries=sa.case((is_further, 0), else_=JOBS.c.expiries),
                total=JOBS.c.total if progress.total is None else progress.total,
                reading=progress.data.model_dump_json() if progress.data else JOBS.c.reading,
            )
            return connection.execute(change.where(_held(lease))).rowcount > 0

    def settle(self, lease: Lease, outcome: Outcome) -> None:
        """End a job as done or failed, or give it back to the queue."""
        with self._store.transaction(write=True) as connection:
            if outcome is None:
                given_back = sa.update(JOBS).where(_held(lease))
                now = self._store.now(connection)
                connection.execute(given_back.values(state="queued", held_until=now))
            elif isinstance(outcome, str):
                self._end(connection, _held(lease), state="failed", message=outcome[:2000])
            else:
                count = outcome.rows if isinstance(outcome, BatchSummary) else outcome.slides
                summary = TypeAdapter(type(outcome)).dump_json(outcome).decode()
                self._end(
                    connection, _held(lease), state="done", summary=summary, done=count, total=count
                )

    def _next(self, connection: sa.Connection, bundle: Bundle) -> Any:
        """Servers of several models may share the state, and a job keeps to its own revision.

        Once nobody serves that revision, the job goes to a server that was reloaded, or restarted
        with a new bundle at the same path.
        """
        now = self._store.now(connection)
        is_free = (JOBS.c.state == "queued") | (JOBS.c.held_until < now)
        if not (free := _rows(connection, _IS_UNFINISHED, is_free)):
            return None
        is_active = sa.func.coalesce(JOBS.c.held_until, JOBS.c.created) > now - _UNATTENDED_SECONDS
        attended = {row.revision or row.model for row in _rows(connection, is_active)}
        roots = AllowedRoots(self._settings.job_roots)
        for row in free:
            wanted = row.revision or row.model
            path = JobRequest.model_validate_json(row.request).path
            if wanted in (bundle.revision, bundle.model) and (not path or roots.allows(path)):
                return row
            if row.served_as in (None, self._served_as) and wanted not in attended:
                return row
        return None

    def _scored_by(self, bundle: Bundle) -> dict[str, str]:
        return {"model": bundle.model, "revision": bundle.revision, "served_as": self._served_as}

    def _end(self, connection: sa.Connection, which: sa.ColumnElement[bool], **values: Any) -> None:
        now = self._store.now(connection)
        change = sa.update(JOBS).where(which).values(ended=now, held_until=now, **values)
        if connection.execute(change).rowcount and values["state"] == "failed":
            metrics.FAILED_JOBS.inc()


def _rows(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], brief: bool = False
) -> list[Any]:
    columns = (c.label(c.key) for c in JOBS.c if not (brief and c is JOBS.c.summary))
    return list(connection.execute(sa.select(*columns).where(*conditions).order_by(JOBS.c.created)))


def _held(lease: Lease) -> sa.ColumnElement[bool]:
    is_held = (JOBS.c.holder == lease.holder) & (JOBS.c.state == "running")
    return (JOBS.c.id == lease.job.id) & is_held


def _job(row: Any) -> Job:
    stored, request = row._asdict(), JobRequest.model_validate_json(row.request)
    data = DataReport.model_validate_json(row.reading or "{}")
    if row.state == "done" and data.kind is None:  # Schema 2 had only jobs of patches.
        data.kind = "patches"
    has_slides = row.state == "done" and data.kind == "slides" and request.path is None
    hours = min(request.keep_pixels_hours, _CENTURY_HOURS)
    derived = {
        "summary": json.loads(stored.get("summary") or "null"),
        "name": request.name or request.path,
        "is_upload": request.path is None,
        "pixels_kept_until": row.ended + 3600 * hours if has_slides else None,
    }
    return Job.model_validate(stored | dict(data) | derived)
