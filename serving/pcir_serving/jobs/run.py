"""One attempt at a job, on a thread of its own: unpack, and score patches or slides."""

import asyncio
import errno
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path

from pcir.batch import AllRejected, BatchSummary, Cancelled, score_dataset
from pcir.batch.tables import write_csv
from pcir.data import ArrayImage, Limits, Row, check_scale, open_data
from pcir.drift import RunningSum
from pcir.errors import InputError, PcirError
from pcir.imaging.decode import MAX_SIDE
from pcir.scorer import Prepared, Scored, Scorer
from pcir.slides import WorklistEntry, is_slides, score_slides
from pcir.slides.sources import list_slides
from pcir.storage import Busy, atomic_file
from pcir_serving.inference.batcher import Batcher
from pcir_serving.inference.deployments import Deployment
from pcir_serving.jobs import archives
from pcir_serving.jobs.confinement import AllowedRoots, ConfinedImage
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.schemas import SETTLING_MINUTES, DataReport, SlidesSummary, in_job_terms
from pcir_serving.jobs.slides import job_rows, list_slide
from pcir_serving.jobs.table import Lease, Outcome, Progress
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.audit import AuditLog, Lines, verdict
from pcir_serving.settings import Settings
from pcir_serving.state.store import StateStoreError
from pcir_serving.state.worklist import WorklistTable, digest

logger = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AUDITED = ("site", "patient", "slide", "quality", "slide_score", "p_value", "is_anomaly")


@dataclass
class Attempt:
    """Runs a job until it ends or `stop` is set. The event loop makes it, and reads `progress`."""

    _lease: Lease
    _files: JobFiles
    _deployment: Deployment
    _settings: Settings
    _audit: AuditLog
    _worklist: WorklistTable

    def __post_init__(self) -> None:
        scorer, batcher = self._deployment.scorer, self._deployment.batcher
        self._job, self._request = self._lease.job, self._lease.request
        self._scorer = _YieldingScorer(scorer, batcher, self._settings.max_side)
        self._sites = scorer.bundle.calibration.sites
        self._loop = asyncio.get_running_loop()
        self.progress, self.stop = Progress(), _YieldingEvent(batcher)

    def run(self) -> Outcome:
        """Do the work. It blocks, and never raises."""
        try:
            while not self.stop.is_set():
                if not self._files.scratch.is_dir():
                    return "The job's files are gone. All replicas need the same --job-folder."
                with suppress(Busy), self._files.lock():
                    return self._score()
                self.stop.wait(0.5)
        except AllRejected as error:  # Its table says why, patch by patch.
            return error.summary
        except Cancelled:
            pass
        except PcirError as error:
            # The engine's own advice on a full disk is for its command.
            if isinstance(cause := error.__cause__, OSError) and cause.errno in _NO_ROOM:
                return f"The job cannot go on: {cause.strerror}."
            message = str(error).replace(str(self._scorer.bundle.path), "The served bundle")
            return self._files.as_uploaded(in_job_terms(message))
        except OSError as error:
            return f"The job cannot go on: {error.strerror}."
        except Exception as error:
            logger.exception("Job %s failed.", self._job.id)
            return f"The server failed on this job: {error!r}"
        return None

    def _score(self) -> BatchSummary | SlidesSummary:
        request, bundle = self._request, self._scorer.bundle
        path = Path(request.path or self._unpack())
        roots = AllowedRoots(self._settings.job_roots if request.path else [self._files.unpacked])

        def check_path(path: Path) -> None:
            self._pause()
            roots.check_slide(path)

        if path.is_file():
            check_path(path)  # A slide with companions outside must not pass for patches.
        side, declared = bundle.metadata.input_size, request.declared()
        kind = "slides" if request.only_new else request.kind
        if kind == "slides" or (
            kind == "auto" and is_slides(path, side, check_path, declared=declared, mostly=True)
        ):
            return self._score_slides(path, check_path)
        return self._score_patches(path, roots)

    def _unpack(self) -> Path:
        files, request, unpacked = self._files, self._request, self._files.unpacked.resolve()
        if request.slide_file:
            slide = unpacked / request.slide_file
            slide.parent.mkdir(parents=True, exist_ok=True)
            return files.upload.rename(slide) if files.upload.exists() else slide
        if not unpacked.exists():
            archives.unpack(files.upload, unpacked, self._settings, self._pause)
        files.upload.unlink(missing_ok=True)
        return unpacked if request.layout else archives.data_in(unpacked, self._sites)

    def _score_patches(self, path: Path, roots: AllowedRoots) -> BatchSummary:
        limits, request = Limits(allows=roots.allows, check_cancelled=self._pause), self._request
        opened = open_data(path, request.declared(), labels=False, sites=self._sites, limits=limits)
        opened = opened.at(request.site or None)

        def confined() -> Iterator[Row]:
            sites: set[str] = set()
            for row in opened:
                self._pause()  # This loop holds the interpreter's lock, which live requests need.
                sites.add(row.site)
                self._check_sites(len(sites))
                image = ConfinedImage(row.image, roots, self._settings.max_request_bytes)
                # An array's file was checked when it was opened.
                yield row if isinstance(row.image, ArrayImage) else replace(row, image=image)

        described = self._files.as_uploaded(opened.description)
        dataset = replace(opened, rows=confined, description=described)
        data = DataReport(kind="patches", description=described[:2000], skipped={**opened.skipped})
        self.progress = Progress(data=data)
        metadata = self._scorer.bundle.metadata
        check_scale(dataset, metadata.input_size, metadata.mpp)
        return score_dataset(
            self._scorer,
            dataset,
            self._files.results("csv"),
            work=self._files.work,
            progress=self._note_progress,
            cancel=self.stop,
            assess=self._assess,
        )

    def _score_slides(self, path: Path, check_path: Callable[[Path], None]) -> SlidesSummary:
        request = self._request
        listed = list_slides(
            path,
            request.declared(),
            site=request.site or None,
            mpp=request.slide_mpp,
            sites=self._sites,
            check_path=check_path,
        )
        self._check_sites(len(sites := sorted({slide.site for slide in listed.slides})))
        # Taken before any is read, so that a file which changes meanwhile is new next time.
        stamps = {s: digest(str(s.file), s.slide, s.patient, s.stamp()) for s in listed.slides}
        known = self._worklist.known_files(stamps.values()) if request.only_new else set()
        new = [slide for slide, stamp in stamps.items() if stamp not in known]
        skipped = Counter(listed.skipped, **{"slides scored before": len(stamps) - len(new)})
        count = f"{len(stamps):,} slide{'s' * (len(stamps) != 1)} from {', '.join(sites)}"
        description = self._files.as_uploaded(f"{next(iter(listed.manifests), path)}: {count}")
        data = DataReport(kind="slides", description=description[:2000], skipped=+skipped)
        self.progress = Progress(data=data)
        usual_age = SETTLING_MINUTES if request.only_new else 0
        min_age = usual_age if request.min_age is None else request.min_age
        worklist = score_slides(
            self._scorer,
            replace(listed, slides=new),
            self._files.slides,
            model_mpp=request.model_mpp,
            min_age=0 if self._job.is_upload else min_age,
            progress=self._note_progress,
            cancel=self.stop,
            assess=self._assess,
            check_path=check_path,
            on_slide=self._on_slide,
        )
        skipped["slides still being written"] = len(worklist.waiting)
        data.skipped = dict(+skipped)
        with atomic_file(self._files.results("csv")) as table:
            rows = (list(row.values()) for row in job_rows(self._files))
            write_csv(table, [field.name for field in fields(WorklistEntry)], rows)
        left = {*worklist.waiting, *(e.path for e in worklist.entries if e.quality == "failed")}
        if not self._job.is_upload:
            with suppress(StateStoreError):  # They are then scored once more, into the same rows.
                self._worklist.known_files((stamps[s] for s in new if s.path not in left), add=True)
        quality = Counter[str](entry.quality for entry in worklist.entries)
        return SlidesSummary(
            slides=quality.total(), resumed=worklist.resumed, quality=quality, drift=worklist.drift
        )

    def _assess(self, batch: Sequence[Prepared]) -> list[Scored]:
        scored = self._deployment.batcher.assess_in_background(batch)
        self._record("verdict", map(_verdict, batch, scored))
        return scored

    def _on_slide(self, entry: WorklistEntry, sums: RunningSum | None) -> None:
        self._record("slide_verdict", [{name: getattr(entry, name) for name in _AUDITED}])
        with suppress(StateStoreError):  # The slide is then listed once the job is done.
            if not list_slide(self._worklist, self._job, self._files, entry):
                return
        if entry.slide_score is None:
            metrics.count_unusable_slide(entry.site)
        if sums is not None:
            drift = self._deployment.drift
            record = drift.record(entry.site, entry.slide, sums, patient=entry.patient)
            asyncio.run_coroutine_threadsafe(record, self._loop).result()

    def _record(self, event: str, lines: Lines) -> None:
        job, bundle = self._job, self._scorer.bundle
        origin = {"job": job.id, "model": bundle.model, "revision": bundle.revision}
        self._audit.append(event, job.owner, lines, **origin)

    def _pause(self) -> None:
        if self.stop.is_set():
            raise Cancelled("The job was stopped.")

    def _check_sites(self, count: int) -> None:
        if count > self._settings.max_sites:  # Each has its place in the stored summary.
            limit = f"The data names over {self._settings.max_sites} sites."
            raise InputError(f"{limit} If they are slides, give --layout, or one --site for all.")

    def _note_progress(self, done: int, total: int) -> None:
        self.progress = self.progress._replace(done=done, total=total)


class _YieldingEvent(threading.Event):
    """Work asks whether it is cancelled before each piece, so that is when it gives way too."""

    def __init__(self, batcher: Batcher) -> None:
        super().__init__()
        self._batcher = batcher

    def is_set(self) -> bool:
        self._batcher.give_way()
        return super().is_set()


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


def _verdict(item: Prepared, scored: Scored) -> dict[str, object]:
    """The hash is of the file that was read or, for a tile or a row of an array, of the pixels."""
    if isinstance(image := item.row.image, ConfinedImage):
        return verdict(scored.result, None) | {"image_sha256": image.sha256}
    return verdict(scored.result, getattr(item.patch, "pixels", None))
