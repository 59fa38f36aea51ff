"""SLIDES, whatever its form, as a list of slides: from files, folders or a slide manifest."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from pcir.data import (
    UNDECLARED,
    Columns,
    DataFrame,
    Declared,
    Entry,
    Labels,
    Manifest,
    image_in,
    meaning,
    read_layout,
    site_name,
)
from pcir.errors import InputError
from pcir.slides.readers import require_readers
from pcir.slides.sources.detection import Slides, is_slides, limits_of, manifest_at
from pcir.slides.sources.files import SLIDE_SUFFIXES, Finder, files_in, names_of
from pcir.slides.sources.source import CheckPath, SlideSource, split_tile_path

__all__ = ["SLIDE_SUFFIXES", "SlideSource", "Slides", "is_slides"]

MAX_SLIDES = 250_000


class Reading(TypedDict, total=False):
    """The keywords that say how to read SLIDES. `pcir.data.Declared` describes each."""

    layout: str | None
    columns: Columns
    encoding: str | None
    slide_folder: str | os.PathLike[str] | None
    annotations: str | os.PathLike[str] | None


@dataclass(frozen=True)
class SlideList:
    """The slides of SLIDES.

    Attributes:
        manifests: The files that named them.
        skipped: How many files and lines were passed over, by reason.
        unlisted: The slides in a folder that its manifest lacks, each with that as its problem.
        notes: How folders were read, in phrases.
        classes: The diagnoses as they were written, if labels were read.
    """

    slides: Sequence[SlideSource]
    manifests: Sequence[Path]
    skipped: Mapping[str, int]
    unlisted: Sequence[SlideSource] = ()
    notes: Sequence[str] = ()
    classes: Collection[str] = ()

    @property
    def files(self) -> list[Path]:
        """Every input file, which no output may replace."""
        annotations = (slide.annotations for slide in self.slides if slide.annotations)
        return [*self.manifests, *(slide.file for slide in self.slides), *annotations]


def list_slides(
    slides: Slides,
    declared: Declared = UNDECLARED,
    *,
    site: str | None = None,
    mpp: float | None = None,
    labels: Labels | None = None,
    sites: Collection[str] = (),
    check_path: CheckPath | None = None,
) -> SlideList:
    """List each slide once. A file that is missing or is no slide is listed, and fails later.

    Args:
        slides: Files, folders and slide manifests, or a data frame with a manifest's columns.
        declared: How to read them.
        site: Every slide's, whatever a manifest or a folder says.
        mpp: For the slides whose files do not record it.
        labels: Reads diagnoses. None leaves them unread, so that none is refused.
        sites: A bundle's sites. A folder that bears one of these names is that site.
        check_path: Called with each file or folder before it is opened.
    """
    require_readers()
    lister = _Lister(declared, labels, sites, check_path)
    givens = [slides] if isinstance(slides, str | os.PathLike | DataFrame) else slides
    unique: dict[object, SlideSource] = {}
    for listed in (source for given in givens for source in lister.sources(given)):
        source = replace(listed, site=site_name(site or listed.site), default_mpp=mpp)
        first = unique.setdefault((source.file, source.slide, source.box), source)
        if first is not source and replace(first, path=source.path, place=source.place) != source:
            raise InputError(
                f"{source.place or source.path}: this slide is listed before, with other values "
                f"({first.place or first.path}). Keep one, or give each its own slide id."
            )
        if len(unique) > MAX_SLIDES:
            raise InputError(f"SLIDES lists over {MAX_SLIDES:,} slides, the limit. Split it up.")
    if not unique:
        raise InputError("SLIDES is empty. Give slide files, folders or a slide manifest.")
    return lister.finish(list(unique.values()))


class _Lister:
    def __init__(
        self,
        declared: Declared,
        labels: Labels | None,
        sites: Collection[str],
        check_path: CheckPath | None,
    ) -> None:
        self._declared, self._labels, self._sites = declared, labels, sites
        self._check = check_path or (lambda path: None)
        self._limits = limits_of(check_path)
        self._finder = Finder(self._limits)
        self._manifests: list[Path] = []
        self._notes: list[str] = []
        self._classes: set[str] = set()
        self._spoken_for: list[Path] = []  # The folders for which a manifest speaks.
        self._users: dict[Path, Path] = {}  # Whose each file of the annotations' folder is.

    def sources(self, given: str | os.PathLike[str] | DataFrame) -> Iterator[SlideSource]:
        if isinstance(given, DataFrame):
            return self._from_table(given)
        if "://" in os.fspath(given):
            raise InputError(f"{given} is a URL. Slides are read from local or mounted files.")
        self._check(path := Path(given))
        if manifest := manifest_at(path, self._declared.layout):
            self._manifests.append(manifest)
            self._spoken_for += [path] if path != manifest else []
            return self._from_table(manifest)
        if path.is_dir() and (files := self._finder.slides_in(path)):
            return self._from_folder(path, files)
        return iter([self._completed(SlideSource(str(given), path.absolute()))])

    def finish(self, slides: list[SlideSource]) -> SlideList:
        taken = {source.file.resolve() for source in slides} if self._spoken_for else set()
        unlisted = [
            SlideSource(
                str(file),
                file.absolute(),
                problem=f"{file} is not in the manifest.csv that speaks for {folder}. Add a row "
                "for it, or give that file as SLIDES to take only what it lists.",
            )
            for folder in self._spoken_for
            for file in self._finder.slides_in(folder)
            if file.resolve() not in taken
        ]
        skipped = self._finder.skipped
        has_none = not any(source.annotations or source.problem for source in slides)
        if (folder := self._declared.annotations) and has_none and self._labels:
            raise InputError(f"--annotations {folder} has no file that is named as a slide is.")
        if folder:
            files = sum(1 for _ in files_in(Path(folder), self._limits))
            skipped["annotation files that name no slide"] += files - len(self._users)
        return SlideList(slides, self._manifests, +skipped, unlisted, self._notes, self._classes)

    def _from_table(self, table: Path | DataFrame) -> Iterator[SlideSource]:
        limits = replace(self._limits, max_rows=MAX_SLIDES)
        manifest = Manifest(table, self._declared, self._labels, limits, of_slides=True)
        # A table that has a column of annotations says which slides have none.
        looks_beside = "annotations" not in manifest.columns
        for entry in manifest:
            try:
                source = self._from_entry(entry, Path(str(manifest.folder)))
                place = manifest.place(entry.number)
                yield self._completed(replace(source, place=place), looks_beside=looks_beside)
            except InputError as error:
                raise InputError(f"{manifest.place(entry.number)}: {error}") from None
        self._classes |= manifest.classes
        self._finder.skipped += manifest.skipped()

    def _from_entry(self, entry: Entry, beside: Path) -> SlideSource:
        name, box = split_tile_path(entry.path or entry.slide or "")
        slide_folder = self._declared.slide_folder
        folder = Path(slide_folder or beside).absolute()
        file, problem = _local(folder, name), None
        if (slide_folder or not entry.path) and not (
            self._limits.is_allowed(file) and file.is_file()
        ):
            try:
                file = file if "/" in name else self._finder.slide_named(name, folder)
            except InputError as error:
                problem = f"{name}: {error}"
        has_annotations = (entry.annotations or "none").casefold() != "none"
        same = ("site", "slide", "patient", "diagnosis", "label", "slide_label", "is_selected")
        return SlideSource(
            entry.path or name,
            file,
            **{field: getattr(entry, field) for field in (*same, "split", "mpp")},
            annotations=_local(beside, str(entry.annotations)) if has_annotations else None,
            box=box,
            problem=problem,
        )

    def _from_folder(self, root: Path, files: Sequence[Path]) -> Iterator[SlideSource]:
        parts = {file: file.parent.relative_to(root).parts for file in files}
        given = self._declared.layout, self._labels, self._sites
        layout = read_layout(root, sorted(set(parts.values())), *given)
        if layout.unread:
            # The GDC and DICOM archives give each slide a folder, whose name says nothing more.
            depth, counts = max(map(len, parts.values())), Counter(parts.values())
            own = {p for p in counts if len(p) == depth and counts[p] == 1 and not _is_label(p[-1])}
            parts = {file: found[:-1] if found in own else found for file, found in parts.items()}
            layout = read_layout(root, sorted(set(parts.values())), *given)
        if layout.unread and self._labels:
            raise InputError(layout.unread)
        self._notes += layout.notes
        classes = layout.classes if "label" in layout.levels else []
        top = root.resolve().name
        self._classes.update(classes or [top] * _is_label(top))
        for file, names in parts.items():
            source = SlideSource(str(file), file.absolute(), **layout.facts[names]._asdict())
            if classes:
                source = replace(source, diagnosis=next(filter(classes.__contains__, names), ""))
            elif _is_label(top):
                source = replace(source, diagnosis=top, label=(self._labels or Labels()).parse(top))
            yield self._completed(source)

    def _completed(self, source: SlideSource, *, looks_beside: bool = True) -> SlideSource:
        """Put a DICOM series' main file for any other, and find the slide's annotations."""
        self._check(source.file)
        if (file := self._finder.main_file(source.file)) != source.file:
            is_own = source.box or source.file.is_dir()
            path = source.path if is_own else str(Path(source.path).with_name(file.name))
            source = replace(source, file=file, path=path)
        folder = self._declared.annotations
        if source.annotations or source.box or source.problem or not (folder or looks_beside):
            return source
        names = [*names_of(file), *filter(None, [source.slide])]
        place = Path(folder).absolute() if folder else file.parent
        try:
            found = self._finder.annotations_named(names, place, below=bool(folder))
        except InputError as error:
            if folder and not place.is_dir():
                raise
            return replace(source, problem=f"{file}: {error}")
        if found and folder and (other := self._users.setdefault(found, file)) != file:
            raise InputError(
                f"{found} could be the annotations of {other} or of {file}. Say which in a slide "
                'manifest\'s column "annotations".'
            )
        return replace(source, annotations=found)


def _local(folder: Path, path: str) -> Path:
    if "://" in path or "\0" in path:
        raise InputError(f"{path[:80]!r} is not the path of a local or mounted file.")
    return Path(str(image_in(folder, path)))


def _is_label(name: str) -> bool:
    """A folder named "1" is more likely a case than a label."""
    return len(name) > 2 and meaning(name) is not None
