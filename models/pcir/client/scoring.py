"""Any number of patches through `/v1/score`, in requests that the server takes."""

import io
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from pcir.client.connection import ServerError, from_json
from pcir.data import Row, read_row
from pcir.drift.report import DriftReport
from pcir.errors import ImageError
from pcir.imaging.decode import ImageSource, read_image
from pcir.parallel import batched
from pcir.results import Result, Results

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

_REQUEST_BYTES = 8 * 2**20
_REQUESTS_AHEAD = 16  # A request has one slide, so rows are gathered by slide this far ahead.


class _File(NamedTuple):
    """A patch to send. One with a `fault` goes empty, so that the server fills in its result."""

    name: str
    data: bytes
    fault: str | None = None


class _Answered(NamedTuple):
    result: Result
    model: str
    revision: str
    drift: DriftReport


class ServedResults(Results):
    """Results from a server, with the model that gave them and their sites' drift.

    Attributes:
        model, revision: None if there are no results, or if the server was reloaded between two of
            the call's requests. `to_pandas` gives each row's own.
        drift: Each site's report, as of its last request. Trust no site whose state is `drift`.
    """

    model: str | None
    revision: str | None

    def __init__(self, answers: Iterable[_Answered] = ()) -> None:
        self._answers = list(answers)
        super().__init__(answer.result for answer in self._answers)
        models = {(answer.model, answer.revision) for answer in self._answers}
        if len(models) > 1:
            log.warning("The server was reloaded meanwhile. `to_pandas` has each row's revision.")
        self.model, self.revision = models.pop() if len(models) == 1 else (None, None)
        self.drift = {answer.result.site: answer.drift for answer in self._answers}
        for site, report in self.drift.items():
            if report.state == "drift":
                log.warning("%s has drifted. %s", site, report.message)

    def to_pandas(self) -> "DataFrame":
        """Return a row for each result, with its `model`, `revision` and `drift` state."""
        given = {id(a.result): (a.model, a.revision, a.drift.state) for a in self._answers}
        frame, names = super().to_pandas(), ("model", "revision", "drift")
        rows = [given.get(id(result), (None,) * 3) for result in self]  # It may have been sorted.
        return frame.assign(**{name: [row[at] for row in rows] for at, name in enumerate(names)})


def score_rows(
    call: Callable[..., Any], rows: Iterable[Row], chunk_size: int, options: dict[str, Any]
) -> Iterator[_Answered]:
    """Yield each row's result, in order. `options` go in the query of every request."""
    model = cache(lambda: call("GET", "v1/model"))

    def file_of(row: Row) -> _File:
        try:
            if row.mpp:  # The server is not told a tile's scale, so it is checked here.
                patch = read_row(row, model()["input_size"], mpp=model()["mpp"])
                if isinstance(patch, ImageError):
                    raise patch
            return _File(row.path, encoded(row.image))
        except ImageError as error:
            return _File(row.path, b"", str(error))
        except OSError as error:
            return _File(row.path, b"", f"the file cannot be read: {str(error.strerror).lower()}")

    for ahead in batched(rows, _REQUESTS_AHEAD * chunk_size):
        slides = defaultdict(list)
        for index, row in enumerate(ahead):
            slides[row.site, row.slide, row.patient].append(index)
        results: dict[int, _Answered] = {}
        for (site, slide, patient), indices in slides.items():
            query = {"site": site, "slide": slide, "patient": patient, **options}
            chunks = _chunks((file_of(ahead[index]) for index in indices), chunk_size)
            answers = (result for chunk in chunks for result in _score(call, chunk, query))
            results.update(zip(indices, answers, strict=True))
        yield from (results[index] for index in range(len(ahead)))


def encoded(image: ImageSource) -> bytes:
    """Return an image's own file, or else its pixels as a PNG."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike) and os.path.isfile(image):  # noqa: PTH113 - Never raises.
        return Path(image).read_bytes()
    Image.fromarray(read_image(image)).save(png := io.BytesIO(), "PNG", compress_level=0)
    return png.getvalue()


def _chunks(files: Iterable[_File], most: int) -> Iterator[list[_File]]:
    chunk: list[_File] = []
    size = 0
    for file in files:
        if chunk and (len(chunk) == most or size + len(file.data) > _REQUEST_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(file)
        size += len(file.data)
    if chunk:
        yield chunk


def _score(call: Callable[..., Any], chunk: list[_File], query: dict[str, Any]) -> list[_Answered]:
    form = [("images", (str(index), file.data)) for index, file in enumerate(chunk)]
    try:
        answer = call("POST", "v1/score", query, files=form)
    except ServerError as error:
        if error.status != 413 or (len(chunk) == 1 and not chunk[0].data):
            raise
        if len(chunk) == 1:  # One image that is too large must not cost the others' results.
            return _score(call, [_File(chunk[0].name, b"", str(error))], query)
        half = len(chunk) // 2
        return _score(call, chunk[:half], query) + _score(call, chunk[half:], query)
    shared = answer["model"], answer["revision"], from_json(DriftReport, answer["drift"])
    results = (from_json(Result, result) for result in answer["results"])
    return [
        _Answered(replace(result, name=file.name, message=file.fault or result.message), *shared)
        for file, result in zip(chunk, results, strict=True)
    ]
