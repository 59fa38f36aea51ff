"""One attempt at a job, on a thread of its own: unpack, score with the batch engine, publish."""

import errno
import logging
import os
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from pcir.batch import BatchSummary, Cancelled, score_dataset
from pcir.data import Dataset, Row
from pcir.errors import PcirError
from pcir.imaging.decode import MAX_SIDE
from pcir.scorer import Prepared, Scored, Scorer
from pcir_serving.inference.batcher import Batcher
from pcir_serving.inference.models import Deployment
from pcir_serving.jobs import archives
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.sources import AllowedRoots, FencedImage, data_in, open_fenced
from pcir_serving.monitoring.audit import AuditLog
from pcir_serving.settings import Settings
from pcir_serving.state.jobs import Lease

logger = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # The engine's advice is for its command.


class Attempt:
    """Other threads read `done` and `total`, and set `stop`."""

    def __init__(
        self,
        lease: Lease,
        files: JobFiles,
        deployment: Deployment,
        settings: Settings,
        audit: AuditLog | None,
    ) -> None:
        self._lease = lease
        self._files = files
        self._deployment = deployment
        self._settings = settings
        self._audit = audit
        self.done = 0
        self.total: int | None = None
        self.stop = threading.Event()

    def outcome(self) -> BatchSummary | str | None:
        """The summary, or why the job failed, or None if it was stopped and can be resumed."""
        try:
            while not self.stop.is_set():
                if not self._files.scratch.is_dir():
                    return "The job's files are gone. All replicas need the same --job-folder."
                with suppress(Timeout), self._files.lock():
                    return self._score()
                self.stop.wait(0.5)
        except Cancelled:
            pass
        except PcirError as error:
            if isinstance(cause := error.__cause__, OSError) and cause.errno in _NO_ROOM:
                return f"The job cannot go on: {cause.strerror}."
            unpacked = str(self._files.unpacked.resolve())
            return str(error).replace(f"{unpacked}{os.sep}", "").replace(unpacked, "The archive")
        except OSError as error:
            return f"The job cannot go on: {error.strerror}."
        except Exception as error:  # noqa: BLE001 - It is logged without its text, which may name a file.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Job %s met a %s:\n%s", self._lease.job, type(error).__name__, frames)
            return f"The server failed on this job: {error!r}"
        return None

    def _score(self) -> BatchSummary:
        deployment = self._deployment
        return score_dataset(
            _YieldingScorer(deployment.scorer, deployment.batcher, self._settings.max_side),
            self._dataset(),
            self._files.results("csv"),
            work=self._files.work,
            progress=self._note_progress,
            cancel=self.stop,
            assess=self._assess,
        )

    def _dataset(self) -> Dataset:
        files, order, settings = self._files, self._lease.order, self._settings
        if order.path is not None:
            path, fence = Path(order.path), AllowedRoots(settings.job_roots)
        else:
            if not files.unpacked.exists():
                archives.unpack(files.upload, files.unpacked, settings, self._pause)
            files.upload.unlink(missing_ok=True)
            sites = self._deployment.scorer.bundle.calibration.sites
            path, fence = (
                data_in(files.unpacked.resolve(), order, sites),
                AllowedRoots([files.unpacked]),
            )
        dataset = open_fenced(path, fence, order, settings)
        # Going through rows holds the interpreter's lock, which live requests need.
        return Dataset(dataset.description, lambda: map(self._in_turn, dataset))

    def _assess(self, batch: Sequence[Prepared]) -> list[Scored]:
        scored = self._deployment.batcher.assess_in_background(batch)
        if self._audit:
            images = [item.row.image for item in batch]
            hashes = [image.sha256 for image in images if isinstance(image, FencedImage)]
            results = zip(hashes, (result for result, _ in scored), strict=True)
            self._audit.record(self._deployment.scorer.bundle.model, results, job=self._lease.job)
        return scored

    def _in_turn(self, row: Row) -> Row:
        self._pause()
        return row

    def _pause(self) -> None:
        self._deployment.batcher.give_way()
        if self.stop.is_set():
            raise Cancelled("The job was stopped.")

    def _note_progress(self, done: int, total: int) -> None:
        self.done, self.total = done, total


class _YieldingScorer(Scorer):
    """Decodes between live requests, and one image at a time, which bounds its memory."""

    def __init__(self, scorer: Scorer, batcher: Batcher, max_side: int) -> None:
        super().__init__(scorer.bundle, scorer.runtime, scorer.false_alarm_rate)
        self._batcher = batcher
        self._max_side = max_side
        self._decoding = threading.Lock()

    def prepare(self, row: Row, *, heatmap: bool = False, max_side: int = MAX_SIDE) -> Prepared:
        with self._decoding:
            self._batcher.give_way()
            return super().prepare(row, heatmap=heatmap, max_side=self._max_side)
