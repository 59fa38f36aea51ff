"""SLIDES, whatever its form, as a list of slides: from files, folders or a slide manifest."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pcir.data import Data, site_name
from pcir.data.dataset import split_name
from pcir.data.folders import MAX_DEPTH
from pcir.data.labels import Labels, is_tissue_class, meaning
from pcir.data.layouts import given_layout
from pcir.data.open import MANIFEST
from pcir.data.tables import DataFrame
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES
from pcir.slides.readers import dicom, require_readers
from pcir.slides.readers.suffixes import SCANNER_SUFFIXES, TIFF_SUFFIXES
from pcir.slides.sources.manifest import read_manifest
from pcir.slides.sources.source import CheckPath, SlideSource

Slides = Data | Sequence[str | os.PathLike[str]]

_TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".tab", ".xlsx", ".xls", ".parquet"})
SLIDE_SUFFIXES = SCANNER_SUFFIXES | TIFF_SUFFIXES | IMAGE_SUFFIXES | {".dcm"}
MAX_FILES = 1_000_000


def anywhere(_: Path) -> None:
    """Allow every path."""


@dataclass(frozen=True)
class SlideList:
    """The slides of SLIDES, the manifests that named them, and the files passed over by reason."""

    slides: Sequence[SlideSource]
    manifests: Sequence[Path]
    skipped: Mapping[str, int]

    @property
    def files(self) -> list[Path]:
        """Every input file, which no output may replace."""
        annotations = (slide.annotations for slide in self.slides if slide.annotations)
        return [*self.manifests, *(slide.file for slide in self.slides), *annotations]


def list_slides(
    slides: Slides,
    *,
    site: str | None = None,
    mpp: float | None = None,
    labels: Labels | None = None,
    layout: str | None = None,
    check_path: CheckPath | None = None,
) -> SlideList:
    """List each slide once. A file that is missing or is no slide is listed, and fails later.

    Args:
        slides: Files, folders and slide manifests, or a data frame with a manifest's columns.
        site: Every slide's, whatever a manifest says. So is `mpp`.
        labels: Helps to find a manifest's column of diagnoses.
        layout: What each level of a folder means, such as "site/label".
        check_path: Called with each file or folder before it is opened.
    """
    require_readers()
    check = check_path or anywhere
    found: list[SlideSource] = []
    manifests, skipped = [], Counter[str]()
    if isinstance(slides, DataFrame):
        found += read_manifest(slides, labels or Labels(), check)
    else:
        for given in [slides] if isinstance(slides, str | os.PathLike) else slides:
            if "://" in os.fspath(given):
                raise InputError(f"{given} is a URL. Slides are read from local or mounted files.")
            check(path := Path(given))
            if manifest := manifest_at(path, layout):
                manifests.append(manifest)
                found += islice(read_manifest(manifest, labels or Labels(), check), MAX_FILES + 1)
            elif path.is_dir():
                found += _folder_slides(path, layout, check, skipped)
            else:
                found.append(SlideSource(str(given), path.absolute()))
    if not found:
        raise InputError("SLIDES is empty. Give slide files, folders or a slide manifest.")
    if len(found) > MAX_FILES:
        raise InputError(f"SLIDES lists over {MAX_FILES:,} files, the limit. Split it up.")
    unique: dict[object, SlideSource] = {}
    for listed in _one_file_each(found, check):
        source = replace(listed, site=site_name(site or listed.site), default_mpp=mpp)
        first = unique.setdefault((source.file, source.slide, source.box), source)
        if replace(first, path="", place="") != replace(source, path="", place=""):
            raise InputError(
                f"{source.place or source.path}: this slide is listed before, with other values "
                f"({first.place or first.path}). Keep one, or give each its own slide id."
            )
    return SlideList(list(unique.values()), manifests, +skipped)


def manifest_at(path: Path, layout: str | None) -> Path | None:
    """Return the manifest that a path is, or that speaks for a folder."""
    if path.suffix.casefold() in _TABLE_SUFFIXES and not path.is_dir():
        return path
    return path / MANIFEST if layout is None and (path / MANIFEST).is_file() else None


def walk(folder: Path, check: CheckPath) -> Iterator[Path]:
    """Yield the files in and below a folder, but for hidden ones and pcir's own results."""
    pending, seen = [folder], set()
    while pending:
        check(current := pending.pop())
        if len(current.parts) - len(folder.parts) > MAX_DEPTH:
            raise InputError(f"{folder} has folders over {MAX_DEPTH} deep, the limit.")
        is_results = (current / "summary.json").exists() and (current / "heatmap.png").exists()
        if (real := current.resolve()) in seen or is_results:
            continue
        seen.add(real)
        try:
            with os.scandir(current) as listing:
                entries = sorted((entry.name, entry.is_dir()) for entry in listing)
        except OSError as error:
            raise InputError(f"{current} cannot be listed: {error.strerror}.") from error
        entries = [entry for entry in entries if not entry[0].startswith(".")]
        yield from (current / name for name, is_folder in entries if not is_folder)
        pending += [current / name for name, is_folder in reversed(entries) if is_folder]


def _folder_slides(
    folder: Path, layout: str | None, check: CheckPath, skipped: Counter[str]
) -> list[SlideSource]:
    files = list(islice(walk(folder, check), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{folder} has over {MAX_FILES:,} files. List its slides in a manifest.")
    scans, pictures = [], []
    for file in files:
        suffix = file.suffix.casefold()
        if suffix in IMAGE_SUFFIXES - TIFF_SUFFIXES:
            pictures.append(file)
        elif suffix in SLIDE_SUFFIXES:
            scans.append(file)
        elif not suffix[1:].isalpha() and file.name != "DICOMDIR":
            check(file)
            scans += [file] if dicom.is_dicom(file) else []
    if scans and pictures:  # Thumbnails, labels, or the parts of a slide in several files.
        skipped["pictures beside slides"] += len(pictures)
    skipped["files of other kinds"] += len(files) - len(scans) - len(pictures)
    chosen = scans or pictures
    if not chosen:
        return [SlideSource(str(folder), folder.absolute())]
    parts = {file: file.parent.relative_to(folder).parts for file in chosen}
    names: Mapping[tuple[str, ...], Mapping[str, str]]
    if layout is None:
        names = {folders: {"label": _diagnosis(folder, folders)} for folders in parts.values()}
    else:
        names = given_layout(folder, list(set(parts.values())), layout, None).names
    return [
        SlideSource(
            path=str(file),
            file=file.absolute(),
            site=site_name(named.get("site")),
            slide=named.get("slide"),
            patient=named.get("patient"),
            diagnosis=named.get("label", ""),
            split=split_name(named.get("split")),
        )
        for file in chosen
        for named in [names[parts[file]]]
    ]


def _diagnosis(root: Path, folders: Sequence[str]) -> str:
    """The name of a folder such as "tumor", so that its slides are not taken as normal.

    Folders that disagree are joined, which is no label, and so stops whatever needs one.
    """
    words = [name for name in folders if len(name) > 2]  # "1" is more likely a case than a label.
    found = [name for name in words if meaning(name) is not None or is_tissue_class(name)]
    if not found:
        own = root.resolve().name
        return own if len(own) > 2 and meaning(own) is not None else ""
    return found[0] if len(set(map(meaning, found))) == 1 else "/".join(found)


def _one_file_each(sources: Sequence[SlideSource], check: CheckPath) -> Iterator[SlideSource]:
    """Put the largest level's file for any file of a DICOM series, or for the series' folder."""
    largest: dict[Path, dict[Path, Path]] = {}
    for source in sources:
        check(source.file)
        is_folder = source.file.is_dir()
        if not is_folder and not dicom.is_dicom(source.file):
            yield source
            continue
        folder = source.file if is_folder else source.file.parent
        if folder not in largest:
            series = dicom.group_series(folder.iterdir())
            largest[folder] = {one.path: files[0].path for files in series for one in files}
        if not is_folder:
            file = largest[folder].get(source.file, source.file)
            path = source.path if source.box else str(Path(source.path).with_name(file.name))
            yield replace(source, file=file, path=path)
        elif len(files := set(largest[folder].values())) > 1:
            raise InputError(
                f"{source.place}: {source.path} holds {len(files)} DICOM series. "
                "Name a file of the one that is meant."
            )
        else:
            yield replace(source, file=next(iter(files), source.file))
