"""Slides' diagnoses and patches' labels as one manifest, for training and measuring models."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pcir.batch.tables import csv_text
from pcir_serving.jobs.files import JobFiles
from pcir_serving.state.feedback import Label, Sampling, read_diagnoses, read_labels
from pcir_serving.state.store import Store
from pcir_serving.state.worklist import ListedSlide, Selection, WorklistTable

COLUMNS = "path", "site", "slide", "patient", "label", "sampling", "slide_label", "mpp"

Row = dict[str, Any]  # The columns, but for `path`, which is `file` and `tile` together.


def export(
    store: Store, job_folder: Path | None, wanted: Selection, kinds: Collection[Sampling]
) -> str:
    """Write the manifest, with each slide's and each patch's newest review under any revision."""
    rows: dict[object, Row] = {}
    for slide, how in read_diagnoses(store, wanted):
        label = int(slide.review is not None and slide.review.diagnosis == "anomalous")
        row = _source(slide, job_folder) | {"label": label, "slide_label": label, "sampling": how}
        row["annotations"] = _locate(slide, slide.annotations, job_folder)
        if slide.folder not in rows or how != "selected":
            rows[slide.folder] = row

    find, newest = cache(WorklistTable(store).find), dict[object, Label]()
    for given in read_labels(store, wanted):
        file, *tile = re.split(r"(?=#xywh=[\d,]+$)", given.path)
        row = {name: getattr(given, name) for name in ("site", "slide", "patient", "mpp")}
        row |= {"file": file, "tile": "".join(tile), "image": given.image_id}
        if tile and given.image_id and (source := find(given.image_id)):
            row |= _source(source, job_folder)
        place = *_identity(row), row["file"], row["tile"]
        newest[place] = last = given.after(newest.get(place))
        rows[place] = row | {"label": int(last.label), "sampling": last.sampling}

    chosen = [row for row in _with_paths([*rows.values()]) if row["sampling"] in kinds]
    columns = [*COLUMNS, *(["annotations"] if any(r.get("annotations") for r in chosen) else [])]
    return "".join(csv_text(columns, (list(map(row.get, columns)) for row in chosen)))


def _source(slide: ListedSlide, job_folder: Path | None) -> Row:
    names = {name: getattr(slide, name) for name in ("site", "slide", "patient")}
    file = _locate(slide, slide.file, job_folder)
    with suppress(OSError):  # A file that was written over may now hold another patient's slide.
        if not slide.is_upload and Path(slide.file).stat().st_mtime_ns != slide.modified_ns:
            file = f"{slide.folder}/{Path(slide.file).name}"
    return names | {"file": file, "mpp": slide.slide_mpp, "image": slide.folder}


def _locate(slide: ListedSlide, file: str | None, job_folder: Path | None) -> str | None:
    """An upload is named where the server has it or, once it is deleted, as it was sent."""
    if file and slide.is_upload and job_folder:
        kept = JobFiles(job_folder, slide.job).unpacked / file
        return str(kept) if kept.exists() else file
    return file


def _identity(row: Row) -> tuple[str | None, ...]:
    return row["site"], row["patient"], row["slide"], row["image"]


def _with_paths(rows: list[Row]) -> list[Row]:
    """Files of one relative name, such as every case's HE.tif, each get a folder."""
    users = Counter(file for file, _ in {(row["file"], _identity(row)) for row in rows})
    for row in rows:
        site, patient, slide, image = _identity(row)
        is_shared = users[row["file"]] > 1 and not re.match(r"[/\\]|\w+:", row["file"])
        names = filter(None, [site, patient, image or slide] if is_shared else [])
        folders = [re.sub(r"[^\w-]+", "_", name) for name in names]
        row["path"] = "/".join([*folders, row["file"]]) + row.get("tile", "")
    return sorted(rows, key=lambda row: row["path"])
