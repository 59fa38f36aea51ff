"""SLIDES, whatever its form, as a list of slides: from files, folders or a slide manifest."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from pcir import data
from pcir.errors import InputError
from pcir.slides.readers import Box, require_readers
from pcir.slides.sources.detection import Slides, is_slides, limits_of, manifest_at
from pcir.slides.sources.files import SLIDE_SUFFIXES, Finder
from pcir.slides.sources.source import CheckPath, SlideSource

__all__ = ["SLIDE_SUFFIXES", "SlideSource", "Slides", "is_slides"]

MAX_SLIDES = 250_000
_TILE = re.compile(r"(.+)#xywh=(\d{1,9}),(\d{1,9}),([1-9]\d{0,4}),([1-9]\d{0,4})")
_SAID_BY_A_ROW = {one.name for one in fields(SlideSource)}.intersection(data.Entry._fields)


@dataclass
class SlideList:
    """The slides of SLIDES, the manifests that named them, and what was passed over, by reason.

    Attributes:
        unlisted: The slides in a folder that its manifest lacks, each with that as its problem.
        notes: How folders were read, in phrases.
        classes: The diagnoses as they were written, if labels were read.
    """

    slides: list[SlideSource] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    unlisted: list[SlideSource] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)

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
    found = SlideList()
    lister = _Lister(found, declared, labels, sites, Finder(limits_of(check_path), found.skipped))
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
    finder: Finder

    def sources(self, given: str | os.PathLike[str] | data.DataFrame) -> Iterator[SlideSource]:
        if isinstance(given, data.DataFrame):
            yield from self._from_table(given)
            return
        _local(Path(), os.fspath(given))
        self.finder.limits.check_path(path := Path(given))
        files = self.finder.slides_in(path) if path.is_dir() else []
        if manifest := manifest_at(path, self.declared.layout):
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
        limits = replace(self.finder.limits, max_rows=MAX_SLIDES)
        manifest = data.Manifest(table, self.declared, self.labels, limits, of_slides=True)
        beside, slide_folder = Path(str(manifest.folder)), self.declared.slide_folder
        folder = Path(slide_folder or beside).absolute()
        for entry in manifest:
            tile = _TILE.fullmatch(path := entry.path or entry.slide or "")
            name, box = (tile[1], Box(*map(int, tile.groups()[1:]))) if tile else (path, None)
            said = {key: getattr(entry, key) for key in _SAID_BY_A_ROW}
            said |= {"path": path, "box": box, "place": (place := manifest.place(entry.number))}
            outlines = "" if str(entry.annotations).casefold() == "none" else entry.annotations
            said["annotations"] = _local(beside, outlines, f"{place}: ") if outlines else None
            source = SlideSource(file=_local(folder, name, f"{place}: "), **said)
            if (slide_folder or not entry.path) and "/" not in name:
                source = self.finder.by_name(source, name, folder)
            # A table that has a column of annotations says which slides have none.
            yield self._completed(source, looks_beside="annotations" not in manifest.columns)
        self.found.classes |= manifest.classes
        self.found.skipped.update(manifest.skipped())

    def _from_folder(self, root: Path, files: Sequence[Path]) -> Iterator[SlideSource]:
        parts = {file: file.parent.relative_to(root).parts for file in files}
        how = self.declared.layout, self.labels, self.sites
        if (layout := data.read_layout(root, sorted(set(parts.values())), *how)).unread:
            # The GDC and DICOM archives give each slide a folder, whose name says nothing more.
            depth, counts = max(map(len, parts.values())), Counter(parts.values())
            own = {p for p in counts if len(p) == depth and counts[p] == 1 and not _label(p[-1])}
            parts = {file: found[:-1] if found in own else found for file, found in parts.items()}
            layout = data.read_layout(root, sorted(set(parts.values())), *how)
        if layout.unread and self.labels:
            raise InputError(layout.unread)
        classes = layout.classes if "label" in layout.levels else []
        top = "" if classes else _label(root.resolve().name)
        self.found.notes += layout.notes
        self.found.classes.update(classes or [top])
        for file, names in parts.items():
            facts = layout.facts[names]._asdict()
            facts["diagnosis"] = next(filter(classes.__contains__, names), top)
            facts |= {"label": self.labels.parse(top)} if top and self.labels else {}
            yield SlideSource(str(file), file.absolute(), **facts)

    def _completed(self, source: SlideSource, *, looks_beside: bool = True) -> SlideSource:
        source = replace(source, file=self.finder.main_file(source.file))
        folder = self.declared.annotations
        if source.annotations or source.box or source.problem or not (folder or looks_beside):
            return source
        return self.finder.with_annotations(source, Path(folder).absolute() if folder else None)


def _local(folder: Path, path: str, place: str = "") -> Path:
    if "://" in path or "\0" in path:
        raise InputError(f"{place}{path[:200]!r} is not the path of a local or mounted file.")
    return Path(str(data.image_in(folder, path)))


def _label(name: str) -> str:
    """A folder's name, if it is a label. One named "1" is more likely a case."""
    return name if len(name) > 2 and data.meaning(name) is not None else ""
