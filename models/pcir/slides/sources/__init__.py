"""SLIDES, whatever its form, as a list of slides: from files, folders or a slide manifest."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PureWindowsPath

from pcir import data
from pcir.data.conventions import HEADINGS
from pcir.errors import InputError
from pcir.slides import annotations
from pcir.slides.readers import Box, dicom, require_readers
from pcir.slides.sources import detection
from pcir.slides.sources.detection import PICTURE_SUFFIXES, SLIDE_SUFFIXES, Slides, files_in
from pcir.slides.sources.source import CheckPath, SlideSource

__all__ = ["SLIDE_SUFFIXES", "CheckPath", "SlideSource", "Slides"]

MAX_SLIDES = 250_000
_TILE = re.compile(r"(.+)#xywh=(\d{1,9}),(\d{1,9}),([1-9]\d{0,4}),([1-9]\d{0,4})")
_FEATURES = re.compile(r"(?i)\.(h5|pt)$")  # STAMP's tables name each slide's file of features.


@dataclass
class SlideList:
    """The slides of SLIDES, the manifests that named them, and what was passed over, by reason."""

    slides: list[SlideSource] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    unlisted: list[SlideSource] = field(default_factory=list)  # A folder's manifest lacks these.
    notes: list[str] = field(default_factory=list)  # How folders were read, in phrases.
    classes: set[str] = field(default_factory=set)  # The diagnoses, as they were written.

    @property
    def files(self) -> list[Path]:
        """Every input file, which no output may replace."""
        annotations = (slide.annotations for slide in self.slides if slide.annotations)
        return [*self.manifests, *(slide.file for slide in self.slides), *annotations]


def list_slides(
    slides: Slides,
    declared: data.Declared = data.UNDECLARED,
    *,
    site: str | None = None,
    mpp: float | None = None,
    labels: data.Labels | None = None,
    sites: Collection[str] = (),
    check_path: CheckPath | None = None,
) -> SlideList:
    """List each slide once. A file that is missing or is no slide is listed, and fails later.

    `site` overrides every slide's, and `mpp` fills in where a file records none. Diagnoses are read
    only with `labels`. A folder that is named as one of `sites` is that site.
    """
    require_readers()
    lister = _Lister(found := SlideList(), declared, labels, sites, detection.limits_of(check_path))
    givens = [slides] if isinstance(slides, str | os.PathLike | data.DataFrame) else slides
    unique: dict[object, SlideSource] = {}
    for listed in (source for given in givens for source in lister.sources(given)):
        if check_path:
            check_path(listed.file)
        source = replace(listed, site=data.site_name(site or listed.site), default_mpp=mpp)
        first = unique.setdefault((source.file, source.slide, source.box), source)
        if first is not source and replace(first, path=source.path, place=source.place) != source:
            raise InputError(
                f"{source.place or source.path}: this slide is listed before, with other values "
                f"({first.place or first.path}). Keep one, or give each its own slide id."
            )
    if not 0 < len(unique) <= MAX_SLIDES:
        raise InputError(f"SLIDES lists {len(unique):,} slides. Give from 1 to {MAX_SLIDES:,}.")
    found.slides, found.skipped = list(unique.values()), +found.skipped
    is_unused = not any(source.annotations or source.problem for source in found.slides)
    if declared.annotations and labels and is_unused:
        raise InputError(f"{declared.annotations} has no file that is named as a slide is.")
    return found


@dataclass
class _Lister:
    found: SlideList
    declared: data.Declared
    labels: data.Labels | None
    sites: Collection[str]
    limits: data.Limits

    def __post_init__(self) -> None:
        self._owners: dict[Path, Path] = {}
        # Each folder is looked into once.
        self._series, self._annotations = cache(self._list_series), cache(self._list_annotations)
        self._slides = cache(lambda folder: _index(self._slides_in(folder), _slide_names))

    def sources(self, given: str | os.PathLike[str] | data.DataFrame) -> Iterator[SlideSource]:
        if isinstance(given, data.DataFrame):
            yield from self._from_table(given)
            return
        _local(Path(), os.fspath(given))
        self.limits.check_path(path := Path(given))
        files = self._slides_in(path) if path.is_dir() else []
        if manifest := detection.manifest_at(path, self.declared.layout):
            self.found.manifests.append(manifest)
            yield from (listed := list(self._from_table(manifest)))
            taken = {source.file.resolve() for source in listed if files}
            for file in (file for file in files if file.resolve() not in taken):
                problem = f"{file} is not in {manifest}. Add it, or give that file as SLIDES."
                self.found.unlisted.append(SlideSource(str(file), file.absolute(), problem=problem))
        elif files:
            yield from map(self._completed, self._from_folder(path, files))
        else:
            yield self._completed(SlideSource(str(given), path.absolute()))

    def _from_table(self, table: Path | data.DataFrame) -> Iterator[SlideSource]:
        declared, diagnoses = self._clinical_table()
        limits = replace(self.limits, max_rows=MAX_SLIDES)
        manifest = data.Manifest(table, declared, self.labels, limits, of_slides=True)
        beside = Path(str(manifest.folder))
        folder = Path(declared.slide_folder or beside).absolute()
        for number, path, facts in manifest:
            written, place = path or facts["slide"], manifest.place(number)
            tile = _TILE.fullmatch(written)
            name, box = (tile[1], Box(*map(int, tile.groups()[1:]))) if tile else (written, None)
            said: data.Facts = facts | diagnoses.get(facts["patient"], {})
            outlines = "" if facts["annotations"].casefold() == "none" else facts["annotations"]
            said["annotations"] = _local(beside, outlines, f"{place}: ") if outlines else None
            file = _local(folder, name, f"{place}: ")
            source = SlideSource(written, file, box=box, place=place, **said)
            is_name = "/" not in name.replace("\\", "/") or _FEATURES.search(name)
            if is_name and (declared.slide_folder or not path):
                source = self._by_name(source, name, folder)
            # A table that has a column of annotations says which slides have none.
            yield self._completed(source, looks_beside="annotations" not in manifest.columns)
        self.found.classes |= manifest.classes
        self.found.skipped.update(manifest.skipped.values())

    def _clinical_table(self) -> tuple[data.Declared, dict[str, data.Facts]]:
        """Take `--columns label=TABLE#HEADING` out of what was declared, and read it by patient."""
        named, found = self.declared.headings(), dict[str, data.Facts]()
        table, _, heading = named.get("label", "").partition("#")
        if not (heading and Path(table).suffix.casefold() in detection.TABLE_SUFFIXES):
            return self.declared, found
        self.limits.check_path(path := Path(table))
        self.found.manifests.append(path)
        columns = {"slide": named.get("patient") or "PATIENT", "label": heading}
        declared = replace(self.declared, columns=dict.fromkeys(HEADINGS, "") | columns)
        rows = data.Manifest(path, declared, self.labels, self.limits, of_slides=True)
        for number, _, facts in rows:
            said = {"label": facts["label"], "diagnosis": facts["diagnosis"]}
            if found.setdefault(patient := facts["slide"], said)["label"] != said["label"]:
                raise InputError(f"{rows.place(number)}: {patient} has another label above.")
        self.found.classes |= rows.classes
        return replace(self.declared, columns=named | {"label": ""}), found

    def _from_folder(self, root: Path, files: Sequence[Path]) -> Iterator[SlideSource]:
        parts = {file: file.parent.relative_to(root).parts for file in files}
        how, counts = (self.declared.layout, self.labels, self.sites), Counter(parts.values())
        if (layout := data.read_layout(root, counts, *how)).unread:
            # The GDC and DICOM archives give each slide a folder, whose name says nothing more.
            # A name that recurs, as in normal/P12 and tumor/P12, may be a patient's.
            depth, uses = max(map(len, counts)), Counter(p[-1:] for p in parts.values())
            own = {p for p in counts if len(p) == depth and uses[p[-1:]] == 1 and not _label(p[-1])}
            parts = {file: found[:-1] if found in own else found for file, found in parts.items()}
            layout = data.read_layout(root, Counter(parts.values()), *how)
        if layout.unread and self.labels:
            raise InputError(layout.unread)
        classes = layout.classes if "label" in layout.levels else []
        top = "" if classes else _label(root.resolve().name)
        self.found.notes += layout.notes
        self.found.classes.update(classes or [top])
        for file, names in parts.items():
            facts = layout.facts[names].copy()
            facts["diagnosis"] = next(filter(classes.__contains__, names), top)
            facts |= {"label": self.labels.parse(top)} if top and self.labels else {}
            yield SlideSource(str(file), file.absolute(), **facts)

    def _completed(self, source: SlideSource, *, looks_beside: bool = True) -> SlideSource:
        """Add the annotation file of the slide's name, from below a folder or else beside it."""
        source = replace(source, file=self._main_file(source.file))
        folder = self.declared.annotations
        if source.annotations or source.box or source.problem or not (folder or looks_beside):
            return source
        index = self._annotations(Path(folder or source.file.parent).absolute())
        names = map(_key, [*_slide_names(source.file), source.slide or ""])
        files = {file for name in names for file in index.get(name, ())}
        found = sorted(filter(annotations.holds_annotations, files))
        owner = self._owners.setdefault(found[0], source.file) if found and folder else source.file
        say = 'Say which in a slide manifest\'s column "annotations".'
        if owner != source.file:
            raise InputError(f"{found[0]} could be for {owner} or for {source.file}. {say}")
        if len(found) > 1:
            doubt = f"its annotations could be any of {data.quoted(map(str, found))}"
            return replace(source, problem=f"{source.file}: {doubt}. {say}")
        return replace(source, annotations=next(iter(found), None))

    def _slides_in(self, folder: Path) -> list[Path]:
        """Return one file for each slide in and below a folder."""
        scans, pictures = [], []
        for file in files_in(folder, self.limits):
            if (suffix := file.suffix.casefold()) in PICTURE_SUFFIXES:
                pictures.append(file)
            elif suffix in SLIDE_SUFFIXES or (file.name != "DICOMDIR" and dicom.is_dicom(file)):
                scans.append(self._main_file(file))
            elif not file.name.casefold().endswith((*annotations.SUFFIXES, ".csv")):
                self.found.skipped["files of other kinds"] += 1
        # Beside a scan, a picture is its thumbnail, its label or one of its parts.
        self.found.skipped["pictures beside slides"] += len(pictures) if scans else 0
        return list(dict.fromkeys(scans or pictures))

    def _main_file(self, path: Path) -> Path:
        """Return the largest level's file for any file of a DICOM series, or for its folder."""
        if not self.limits.is_allowed(path):
            return path
        if not path.is_dir():
            return self._series(path.parent).get(path, path) if dicom.is_dicom(path) else path
        if len(mains := set(self._series(path).values())) > 1:
            raise InputError(f"{path} holds {len(mains)} DICOM series. Name a file of one of them.")
        return next(iter(mains), path)

    def _by_name(self, source: SlideSource, name: str, folder: Path) -> SlideSource:
        """Give a source the one slide in or below a folder that has a name."""
        bare = PureWindowsPath(name).name
        found = self._slides(folder).get(_key(_FEATURES.sub("", bare)), set())
        # STAMP's features lie in subfolders as the slides do, and that tells namesakes apart.
        there = {file for file in found if bare != name and file.parent == source.file.parent}
        if len(found := {source.file} & found or there or found) == 1:
            return replace(source, file=min(found))
        cause = f"it could be any of {data.quoted(map(str, sorted(found)))}. Give its path"
        cause = cause if found else f"no slide in {folder} has this name. Check --slide-folder"
        return replace(source, problem=f"{source.place}, {name}: {cause}.")

    def _list_series(self, folder: Path) -> dict[Path, Path]:
        series = dicom.group_series(filter(self.limits.is_allowed, folder.iterdir()))
        return {one.path: files[0].path for files in series for one in files}

    def _list_annotations(self, folder: Path) -> dict[str, set[Path]]:
        # The folder of a slide that was named may be missing, or not allowed to be listed.
        beside = folder.glob("*") if self.limits.is_allowed(folder) else ()
        files = files_in(folder, self.limits) if self.declared.annotations else beside
        named = filter(_annotation_names, files)
        return _index(filter(self.limits.is_allowed, named), _annotation_names)


def _slide_names(file: Path) -> list[str]:
    """The GDC puts a UUID after a barcode, and a DICOM series goes by its folder's name."""
    is_dicom = file.suffix.casefold() not in SLIDE_SUFFIXES - {".dcm"}
    short = re.sub(r"(?i)\.(ome|[\da-f-]{36})$", "", file.stem)
    return [file.name, file.stem, short, *[file.parent.name] * is_dicom]


def _annotation_names(file: Path) -> list[str]:
    return [file.name[: -len(s)] for s in annotations.SUFFIXES if file.name.casefold().endswith(s)]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _index(files: Iterable[Path], names: Callable[[Path], list[str]]) -> dict[str, set[Path]]:
    index = defaultdict(set)
    for file in files:
        for name in names(file):
            index[_key(name)].add(file)
    return index


def _local(folder: Path, path: str, place: str = "") -> Path:
    if "://" in path or "\0" in path:
        raise InputError(f"{place}{path[:200]!r} is not the path of a local or mounted file.")
    return Path(str(data.image_in(folder, path)))


def _label(name: str) -> str:
    """A folder's name, if it is a label. One named "1" is more likely a case."""
    return name if len(name) > 2 and data.meaning(name) is not None else ""
