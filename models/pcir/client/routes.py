"""`Client`: a method for each of the server's routes."""

import base64
import io
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, cast
from urllib.parse import quote

from pcir.batch.tables import read_table
from pcir.bundle.neighbours import Neighbour
from pcir.client.connection import Connection, ServerError, from_json
from pcir.client.scoring import ServedResults, encoded, score_rows
from pcir.data import Images, OneOrEach, rows_of, site_name
from pcir.drift.report import DriftReport, SlideReport
from pcir.errors import InputError, PcirError
from pcir.imaging.decode import ImageSource
from pcir.storage import write_file

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Json = dict[str, Any]

_LABEL_FIELDS = ("path", "label", "is_anomaly", "site", "slide", "patient", "revision", "sampling")


class Job(SimpleNamespace):
    """A job as it was when the server answered, with the fields of `GET /v1/jobs/ID`."""

    id: str
    state: str


@dataclass(frozen=True)
class TableFile:
    """A table that the server sent, in the `format` "csv" or "parquet"."""

    data: bytes = field(repr=False)
    format: str

    def save(self, path: StrPath) -> Path:
        """Write the file atomically, and return its path."""
        write_file(Path(path), self.data)
        return Path(path)

    def to_pandas(self) -> "DataFrame":
        """Read the table, with names exactly as they were given."""
        return read_table(io.BytesIO(self.data), f".{self.format}")


class Client(Connection):
    """Calls a server. It is safe to share between threads, and uses no proxy.

    A refusal raises `ServerError`. Lists of dictionaries are the route's own JSON, and go into
    `pandas.json_normalize` as they are.

    Args:
        url: The server's, such as "http://127.0.0.1:3000".
        api_key: If the server has keys.
        ca_file: The certificate to trust, if no public authority signed the server's.
        chunk_size: The most patches in a request.
        retries: How often a request is sent again after a 429.
        timeout: Seconds of silence before a request fails.
    """

    def score(
        self,
        images: Images,
        site: OneOrEach = None,
        *,
        slide: OneOrEach = None,
        patient: str | None = None,
        heatmap: bool = False,
        monitor: bool = True,
    ) -> ServedResults:
        """Score what `Scorer.score` takes, and return what it does. File names are not sent.

        With `monitor=False`, the patches stay out of their site's drift window.
        """
        rows = rows_of(images, site, slide)
        if patient is not None:
            rows = (replace(row, patient=patient) for row in rows)
        options = {"heatmap": heatmap, "monitor": None if monitor else False}
        return ServedResults(score_rows(self._call, rows, self._chunk_size, options))

    def nearest(self, image: ImageSource) -> list[Neighbour]:
        """Return the normal training patches most like an image, if the bundle keeps any."""
        found = self._send("POST", "v1/preview/nearest", content=encoded(image)).json()
        return [Neighbour(n["site"], n["distance"], base64.b64decode(n["jpeg"])) for n in found]

    def preview(self, image: ImageSource) -> bytes:
        """Return a small PNG of an image, as the server decodes it."""
        return self._send("POST", "v1/preview", content=encoded(image)).content

    # The model

    def describe(self) -> Json:
        """Return what `pcir inspect --json` prints of the model that is being served."""
        return self._call("GET", "v1/model")

    def reload(
        self, to: str | None = None, *, force: bool = False, keep_sites: bool = False
    ) -> Json:
        """Serve the bundle that is now at the server's path, or a tag or revision of its store.

        A bundle that lacks a served site's calibration, or is no better than chance, is refused
        without `force`. `keep_sites` refuses the first even with it.
        """
        return self._change("v1/model/reload", to=to, force=force, keep_sites=keep_sites)

    def rollback(self, *, force: bool = False) -> Json:
        """Return the server to its previous revision, and describe that bundle."""
        return self._change("v1/model/rollback", force=force)

    def switch_to_shadow(self, *, force: bool = False) -> Json:
        """Put the shadow in service. `shadow()` has its check."""
        return self._change("v1/shadow/switch", force=force)

    def shadow(self) -> Json:
        """Return how the verdicts of `pcir serve --shadow` compare with the live ones, by site."""
        return self._call("GET", "v1/shadow")

    # Drift

    def drift(self, site: str | None = None) -> DriftReport:
        """Return a site's drift report."""
        return cast(DriftReport, from_json(DriftReport, self._call("GET", _drift_path(site))))

    def drift_reports(self) -> list[DriftReport]:
        """Return every monitored site's drift report."""
        return [from_json(DriftReport, r) for r in self._call("GET", "v1/drift")["sites"]]

    def drift_history(self, site: str | None = None) -> list[Json]:
        """Return a site's states and signals over time, oldest first."""
        return list(self._call("GET", f"{_drift_path(site)}/history")["points"])

    def reset_drift(self, site: str | None = None) -> None:
        """Empty a site's drift window, as after its scanner has been repaired."""
        self._send("DELETE", _drift_path(site))

    def slides(
        self, site: str | None = None, *, slide: str | None = None, patient: str | None = None
    ) -> list[SlideReport]:
        """Return the quality checks of a site's recent slides, or of those with these ids."""
        query = {"site": site, "slide": slide, "patient": patient}
        return [from_json(SlideReport, r) for r in self._call("GET", "v1/slides", query)["slides"]]

    # Jobs

    def submit_job(
        self, upload: StrPath | None = None, *, path: StrPath | None = None, **options: Any
    ) -> Job:
        """Queue an archive or a slide to `upload`, or a `path` under one of the server's job roots.

        `options` are those of `POST /v1/jobs`, such as `site`, `layout` and `slide_mpp`.
        """
        if path is not None and upload is None:
            return Job(**self._call("POST", "v1/jobs", options, json={"path": os.fspath(path)}))
        if upload is None or path is not None:
            raise InputError("Give a file to upload, or a path on the server, but not both.")
        if not (file := Path(upload)).is_file():
            raise InputError(f"{file} is not a file. Upload an archive or a slide.")
        with file.open("rb") as body:
            return Job(**self._call("POST", "v1/jobs", {"name": file.name} | options, content=body))

    def jobs(self) -> list[Job]:
        """Return every job that is kept, newest first."""
        return [Job(**job) for job in self._call("GET", "v1/jobs")["jobs"]]

    def job(self, job: Job | str) -> Job:
        """Return a job as it is now."""
        return Job(**self._call("GET", _job_path(job)))

    def wait_for_job(self, job: Job | str, *, timeout: float | None = None) -> Job:
        """Return a job once it is done. Raise if it fails, is cancelled or outlasts `timeout`."""
        started, pause = time.monotonic(), 0.05
        while (now := self.job(job)).state in ("queued", "running"):
            if timeout is not None and time.monotonic() - started > timeout:
                raise PcirError(f"Job {now.id} is still {now.state} after {timeout:g} s.")
            time.sleep(pause := min(1.5 * pause, 2))
        if now.state != "done":
            raise PcirError(f"Job {now.id} ended as {now.state}. {now.message or ''}".strip())
        return now

    def cancel_job(self, job: Job | str, *, purge: bool = False) -> Job:
        """Cancel a job that has not ended. `purge` also deletes any job's record and results."""
        return Job(**self._call("DELETE", _job_path(job), {"purge": purge}))

    def job_results(self, job: Job | str, format: Literal["csv", "parquet"] = "csv") -> TableFile:
        """Download a finished job's table: a row for each patch, or the worklist of its slides."""
        response = self._send("GET", f"{_job_path(job)}/results", {"format": format})
        return TableFile(response.content, format)

    def job_slides(self, job: Job | str) -> list[Json]:
        """Return a slide job's worklist, most suspicious first, with each slide's `index`."""
        return list(self._call("GET", f"{_job_path(job)}/slides")["slides"])

    def job_slide(self, job: Job | str, index: int) -> Json:
        """Return the summary of one of a job's slides."""
        return self._call("GET", f"{_job_path(job)}/slides/{index:d}")

    def job_slide_file(self, job: Job | str, index: int, name: str) -> bytes:
        """Download one of a slide's results, such as "tiles.csv" or "regions.geojson"."""
        path = f"{_job_path(job)}/slides/{index:d}/files/{quote(name, safe='')}"
        return self._send("GET", path).content

    def job_slide_region(
        self, job: Job | str, index: int, *, x: int, y: int, width: int, height: int, size: int
    ) -> bytes:
        """Download a JPEG of a region in full-resolution pixels, with `size` as its longer side."""
        query = {"x": x, "y": y, "width": width, "height": height, "size": size}
        return self._send("GET", f"{_job_path(job)}/slides/{index:d}/region", query).content

    # The worklist and feedback

    def worklist(self, **filters: Any) -> Iterator[Json]:
        """Yield the server's slides with their reviews, most suspicious first, page by page.

        `filters` are those of `GET /v1/worklist`, such as `site`, `state` and `since`.
        """
        while True:
            page = self._call("GET", "v1/worklist", filters)
            yield from page["slides"]
            if not page["next"]:
                return
            filters["after"] = page["next"]

    def review(self, id: str, diagnosis: str | None, note: str = "") -> Json:
        """Record a row as "normal", "anomalous" or "undetermined". None withdraws its review."""
        path = f"v1/worklist/{quote(id, safe='')}/review"
        if diagnosis is None:
            return self._call("DELETE", path)
        return self._call("POST", path, json={"diagnosis": diagnosis, "note": note})

    def draw_slides(self, size: int, **filters: Any) -> list[str]:
        """Draw rows of the worklist at random, whose reviews can then set thresholds."""
        return list(self._call("POST", "v1/worklist/draw", {"size": size, **filters})["ids"])

    def send_feedback(
        self,
        labels: "Iterable[Mapping[str, Any]] | DataFrame",
        *,
        revision: str | None = None,
        sampling: Literal["selected", "random"] | None = None,
    ) -> Json:
        """Store patches' labels, all or none, with the fields of `POST /v1/feedback`.

        Of a DataFrame, such as a job's table with a `label` column added, other columns and rows
        with no label are left out. `revision` and `sampling` are for labels that name none.
        """
        if hasattr(labels, "convert_dtypes"):
            # A column of whole numbers with a gap in it is float, and slide 31 would be "31.0".
            table = labels.convert_dtypes().to_json(orient="records", default_handler=str)
            labels = [_label_of(row) for row in json.loads(table) if row.get("label") is not None]
        shared = _label_of({"revision": revision, "sampling": sampling})
        body = {"labels": [{**shared, **label} for label in labels]}
        return self._call("POST", "v1/feedback", json=body)

    def withdraw_label(self, id: str) -> None:
        """Withdraw a label, by one of the `ids` that `send_feedback` returned."""
        self._send("DELETE", f"v1/feedback/{quote(id, safe='')}")

    def feedback(self, site: str | None = None, **filters: Any) -> list[Json]:
        """Return the false-positive rate and sensitivity measured from patches' labels, by site."""
        return list(self._call("GET", "v1/feedback", {"site": site, **filters})["sites"])

    def feedback_manifest(self, site: str | None = None, **filters: Any) -> TableFile:
        """Download the reviews and labels, as a manifest that `train` and `calibrate` read.

        `filters` are `revision`, `sampling`, `since` and `until`.
        """
        query = {"site": site, "format": "csv", **filters}
        return TableFile(self._send("GET", "v1/feedback", query).content, "csv")

    # The server

    def is_live(self) -> bool:
        """Tell whether the server answers at all."""
        return self._answers("livez")

    def is_ready(self) -> bool:
        """Tell whether the server can score."""
        return self._answers("readyz")

    def metrics(self) -> str:
        """Return the server's metrics, in Prometheus's text format."""
        return self._send("GET", "metrics").text

    def openapi(self) -> Json:
        """Return the OpenAPI description of the routes."""
        return self._call("GET", "openapi.json")

    def _change(self, path: str, **query: Any) -> Json:
        answer = self._call("POST", path, query)
        if answer["warning"]:
            log.warning("Revision %s was forced. %s", answer["revision"], answer["warning"])
        return answer

    def _answers(self, probe: str) -> bool:
        with suppress(ServerError):
            return self._send("GET", probe).is_success
        return False


def _drift_path(site: str | None) -> str:
    # Dots are escaped too, or a site named ".." would be resolved to another route.
    return f"v1/drift/{quote(site_name(site), safe='').replace('.', '%2E')}"


def _job_path(job: Job | str) -> str:
    return f"v1/jobs/{quote(job.id if isinstance(job, Job) else job, safe='')}"


def _label_of(row: Json) -> Json:
    label = {name: row[name] for name in _LABEL_FIELDS if row.get(name) is not None}
    return label | {id: str(label[id]) for id in ("site", "slide", "patient") if id in label}
