"""Jobs in the state store. A worker holds one by a lease, which another may take once it expires.

Servers on one machine share a store by default. So a job is seen only by servers that have one of
its server's API keys, and is scored only by its own revision.
"""

import hashlib
import json
import uuid
from collections.abc import Iterable
from threading import Event
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from pcir.batch import BatchSummary
from pcir.bundle import Bundle
from pcir_serving.errors import TooManyJobs
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.schemas import UNFINISHED, DataReport, Job, JobRequest, SlidesSummary
from pcir_serving.settings import Settings
from pcir_serving.state.schema import JOBS
from pcir_serving.state.store import Store

# A summary if the job is done, the reason if it failed, and None if it can be resumed.
Ending = BatchSummary | SlidesSummary | str | None

# A job may be what kills its worker, and must not take each of the others down in turn for ever.
MAX_LAPSES = 3
_UNATTENDED_SECONDS = 5  # Several times what an idle worker takes to claim a job.
_CENTURY_HOURS = 876_000  # Any longer might not be a date.
_KEYLESS = "keyless"
_IS_UNFINISHED = JOBS.c.state.in_(UNFINISHED)


class Lease(NamedTuple):
    """One worker's hold on a job."""

    job: str
    holder: str
    request: JobRequest


class Progress(NamedTuple):
    """How far an attempt at a job has come."""

    done: int = 0
    total: int | None = None
    data: DataReport | None = None


class JobTable:
    """One server's view of the jobs. Each method blocks."""

    def __init__(self, store: Store, settings: Settings, key_digests: Iterable[bytes] = ()) -> None:
        self._store = store
        self._settings = settings
        self._keys = set(map(_key_id, key_digests)) or {_KEYLESS}
        served_as = f"{settings.bundle!a} {settings.false_alarm_rate}"
        self._served_as = hashlib.sha256(served_as.encode()).hexdigest()[:16]

    def check_room(self) -> None:
        """Raise `TooManyJobs` if the queue is full."""
        with self._store.transaction() as connection:
            self._check_room(connection)

    def add(self, job: str, request: JobRequest, bundle: Bundle, withdrawn: Event) -> Job:
        """Queue a job, unless its caller gave up and set `withdrawn` while the store was locked."""
        with self._store.transaction(write=True) as connection:
            if withdrawn.is_set():
                raise TimeoutError
            self._check_room(connection)
            added = sa.insert(JOBS).values(
                id=job,
                state="queued",
                owner=" ".join(sorted(self._keys)),
                created=self._store.now(connection),
                request=request.model_dump_json(),
                done=0,
                lapses=0,
                **self._scored_by(bundle),
            )
            row = connection.execute(added.returning(JOBS)).one()
        if withdrawn.is_set():  # The commit itself was slow.
            self.cancel(job, purge=True)
        return _job(row)

    def find(self, job: str) -> Job | None:
        """Return one of this server's jobs."""
        with self._store.transaction() as connection:
            return next(map(_job, self._own(connection, JOBS.c.id == job)), None)

    def newest_first(self) -> list[Job]:
        """List this server's jobs."""
        with self._store.transaction() as connection:
            return list(map(_job, reversed(self._own(connection))))

    def states(self) -> dict[str, str]:
        """Return the state of each of this server's jobs."""
        with self._store.transaction() as connection:
            return {row.id: row.state for row in self._own(connection, brief=True)}

    def of_every_server(self) -> dict[str, Job]:
        """Return all jobs without their summaries, for the cleaning of the folder they share."""
        with self._store.transaction() as connection:
            return {row.id: _job(row) for row in connection.execute(_select(brief=True))}

    def cancel(self, job: str, *, purge: bool) -> Job | None:
        """Cancel a job that has not ended. `purge` also deletes any job's record."""
        this = JOBS.c.id == job
        with self._store.transaction(write=True) as connection:
            if not self._own(connection, this):
                return None
            self._end(connection, this & _IS_UNFINISHED, state="cancelled")
            [row] = self._own(connection, this)
            if purge:
                connection.execute(sa.delete(JOBS).where(this))
        return _job(row)

    def prune(self) -> list[str]:
        """Delete the records of the oldest ended jobs past the limit, and return their ids."""
        with self._store.transaction() as connection:
            ended = self._own(connection, ~_IS_UNFINISHED, brief=True)
        ended.sort(key=lambda row: row.ended, reverse=True)
        if surplus := [row.id for row in ended[self._settings.max_ended_jobs :]]:
            with self._store.transaction(write=True) as connection:
                connection.execute(sa.delete(JOBS).where(JOBS.c.id.in_(surplus)))
        return surplus

    def share_keys(self) -> None:
        """Give this server's jobs to all of its keys, so that they outlast a rotation."""
        with self._store.transaction() as connection:
            owners = {row.owner for row in self._own(connection, brief=True) if row.owner}
        for owner in owners:
            if not self._keys <= (keys := set(owner.split())):
                with self._store.transaction(write=True) as connection:
                    shared = sa.update(JOBS).values(owner=" ".join(sorted(keys | self._keys)))
                    connection.execute(shared.where(JOBS.c.owner == owner))

    def claim(self, bundle: Bundle) -> Lease | None:
        """Take the oldest job that nobody holds and that this server may score."""
        with self._store.transaction() as connection:  # An idle worker takes no write lock.
            if not self._next(connection, bundle):
                return None
        with self._store.transaction(write=True) as connection:
            while row := self._next(connection, bundle):
                this, lapses = JOBS.c.id == row.id, row.lapses + (row.state == "running")
                if lapses >= MAX_LAPSES:
                    message = f"Its worker died {lapses} times at one place. Is memory short?"
                    self._end(connection, this, state="failed", message=message)
                    continue
                lease = Lease(row.id, uuid.uuid4().hex, JobRequest.model_validate_json(row.request))
                taken = sa.update(JOBS).values(
                    state="running",
                    holder=lease.holder,
                    held_until=self._expiry(connection),
                    lapses=lapses,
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
                held_until=self._expiry(connection),
                done=sa.case((is_further, progress.done), else_=JOBS.c.done),
                lapses=sa.case((is_further, 0), else_=JOBS.c.lapses),
                total=JOBS.c.total if progress.total is None else progress.total,
                reading=progress.data.model_dump_json() if progress.data else JOBS.c.reading,
            )
            return connection.execute(change.where(_held(lease))).rowcount > 0

    def settle(self, lease: Lease, ending: Ending) -> None:
        """End a job as done or failed, or give it back to the queue."""
        with self._store.transaction(write=True) as connection:
            if ending is None:
                given_back = sa.update(JOBS).where(_held(lease))
                now = self._store.now(connection)
                connection.execute(given_back.values(state="queued", held_until=now))
            elif isinstance(ending, str):
                self._end(connection, _held(lease), state="failed", message=ending[:2000])
            else:
                count = ending.rows if isinstance(ending, BatchSummary) else ending.slides
                summary = TypeAdapter(type(ending)).dump_json(ending).decode()
                self._end(
                    connection, _held(lease), state="done", summary=summary, done=count, total=count
                )

    def _own(
        self, connection: sa.Connection, *conditions: sa.ColumnElement[bool], brief: bool = False
    ) -> list[Any]:
        """Oldest first. A job from before owners were recorded is every server's, as it was."""
        rows = connection.execute(_select(brief=brief).where(*conditions).order_by(JOBS.c.created))
        return [row for row in rows if row.owner is None or self._keys & set(row.owner.split())]

    def _next(self, connection: sa.Connection, bundle: Bundle) -> Any:
        now = self._store.now(connection)
        is_free = (JOBS.c.state == "queued") | (JOBS.c.held_until < now)
        if not (free := self._own(connection, _IS_UNFINISHED, is_free)):
            return None
        is_active = sa.func.coalesce(JOBS.c.held_until, JOBS.c.created) > now - _UNATTENDED_SECONDS
        attended = {row.revision or row.model for row in self._own(connection, is_active)}
        roots = AllowedRoots(self._settings.job_roots)
        for row in free:
            # A server that was reloaded, or restarted with a new bundle at its path, inherits
            # the jobs that nobody serves the revision of any longer.
            is_heir = row.served_as in (None, self._served_as)
            wanted = row.revision or row.model
            path = JobRequest.model_validate_json(row.request).path
            if wanted in (bundle.revision, bundle.model) and (not path or roots.allows(path)):
                return row
            if is_heir and wanted not in attended:
                return row
        return None

    def _scored_by(self, bundle: Bundle) -> dict[str, str]:
        return {"model": bundle.model, "revision": bundle.revision, "served_as": self._served_as}

    def _end(self, connection: sa.Connection, which: sa.ColumnElement[bool], **values: Any) -> None:
        now = self._store.now(connection)
        connection.execute(sa.update(JOBS).where(which).values(ended=now, held_until=now, **values))

    def _expiry(self, connection: sa.Connection) -> float:
        return self._store.now(connection) + self._settings.job_lease_seconds

    def _check_room(self, connection: sa.Connection) -> None:
        if (count := len(self._own(connection, _IS_UNFINISHED))) >= self._settings.max_jobs:
            raise TooManyJobs(
                f"{count} jobs are queued or running, which is the limit. Wait, or cancel one."
            )


def _key_id(digest: bytes) -> str:
    """A slow hash, so that whoever reads the store cannot cheaply guess a weak key."""
    return hashlib.pbkdf2_hmac("sha256", digest, b"pcir jobs", 20_000, 8).hex()


def _select(*, brief: bool) -> sa.Select[Any]:
    return sa.select(*(column for column in JOBS.c if not (brief and column is JOBS.c.summary)))


def _held(lease: Lease) -> sa.ColumnElement[bool]:
    return (JOBS.c.id == lease.job) & (JOBS.c.holder == lease.holder) & (JOBS.c.state == "running")


def _job(row: Any) -> Job:
    stored, request = row._asdict(), JobRequest.model_validate_json(row.request)
    data = DataReport.model_validate_json(row.reading or "{}")
    if row.state == "done" and data.kind is None:  # It is from before jobs took slides.
        data.kind = "patches"
    has_slides = row.state == "done" and data.kind == "slides" and request.path is None
    hours = min(request.keep_pixels_hours, _CENTURY_HOURS)
    derived = {
        "summary": json.loads(stored.get("summary") or "null"),
        "name": request.name or request.path,
        "pixels_kept_until": row.ended + 3600 * hours if has_slides else None,
    }
    return Job.model_validate(stored | dict(data) | derived)
