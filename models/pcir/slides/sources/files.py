"""Finding slides' files in a folder, and finding a slide or its annotations by name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from pcir.data import Limits, quoted, walk
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES
from pcir.slides import annotations
from pcir.slides.readers import dicom
from pcir.slides.readers.suffixes import SCANNER_SUFFIXES, TIFF_SUFFIXES
from pcir.slides.sources.source import SlideSource

SLIDE_SUFFIXES = SCANNER_SUFFIXES | TIFF_SUFFIXES | IMAGE_SUFFIXES | {".dcm"}
PICTURE_SUFFIXES = IMAGE_SUFFIXES - TIFF_SUFFIXES
_FEATURES = re.compile(r"(?i)\.(h5|pt)$")  # STAMP's tables name each slide's file of features.
_SAY = 'Say which in a slide manifest\'s column "annotations".'


def files_in(folder: Path, limits: Limits) -> Iterator[Path]:
    """Yield the files in and below a folder, but for pcir's own results. A Zarr is one file."""
    for parts, listing in walk(folder, limits):
        if "summary.json" in listing.others and "heatmap.png" in listing.images:
            listing.folders.clear()
            continue
        stores = [name for name in listing.folders if name.casefold().endswith(".zarr")]
        listing.folders = [name for name in listing.folders if name not in stores]
        names = sorted([*stores, *listing.slides, *listing.images, *listing.others])
        yield from map(folder.joinpath(*parts).joinpath, names)


class Finder:
    """Looks into each folder once, and counts in `skipped` the files that it passes over."""

    def __init__(self, limits: Limits, skipped: Counter[str]) -> None:
        self.limits, self._skipped = limits, skipped
        self._owners: dict[Path, Path] = {}
        self._series = cache(self._list_series)
        self._slides = cache(lambda folder: _index(self.slides_in(folder), _slide_names))
        self._annotations = cache(self._list_annotations)

    def slides_in(self, folder: Path) -> list[Path]:
        """Return one file for each slide in and below a folder."""
        scans, pictures = [], []
        for file in files_in(folder, self.limits):
            if (suffix := file.suffix.casefold()) in PICTURE_SUFFIXES:
                pictures.append(file)
            elif suffix in SLIDE_SUFFIXES or (file.name != "DICOMDIR" and dicom.is_dicom(file)):
                scans.append(self.main_file(file))
            elif not file.name.casefold().endswith((*annotations.SUFFIXES, ".csv")):
                self._skipped["files of other kinds"] += 1
        # Beside a scan, a picture is its thumbnail, its label or one of its parts.
        self._skipped["pictures beside slides"] += len(pictures) if scans else 0
        return list(dict.fromkeys(scans or pictures))

    def main_file(self, path: Path) -> Path:
        """Return the largest level's file for any file of a DICOM series, or for its folder."""
        if not self.limits.is_allowed(path):
            return path
        if not path.is_dir():
            return self._series(path.parent).get(path, path) if dicom.is_dicom(path) else path
        if len(mains := set(self._series(path).values())) > 1:
            raise InputError(f"{path} holds {len(mains)} DICOM series. Name a file of one of them.")
        return next(iter(mains), path)

    def by_name(self, source: SlideSource, name: str, folder: Path) -> SlideSource:
        """Give a source the one slide in or below a folder that has a name."""
        found = self._slides(folder).get(_key(_FEATURES.sub("", name)), set())
        if len(found := {source.file} & found or found) == 1:
            return replace(source, file=min(found))
        cause = f"it could be any of {quoted(map(str, sorted(found)))}. Give its path"
        cause = cause if found else f"no slide in {folder} has this name. Check --slide-folder"
        return replace(source, problem=f"{source.place}, {name}: {cause}.")

    def with_annotations(self, source: SlideSource, folder: Path | None) -> SlideSource:
        """Give a source the annotation file of its name, from below a folder or else beside it."""
        index = self._annotations(folder or source.file.parent, folder is not None)
        names = map(_key, [*_slide_names(source.file), source.slide or ""])
        files = {file for name in names for file in index.get(name, ())}
        found = sorted(filter(annotations.holds_annotations, files))
        owner = self._owners.setdefault(found[0], source.file) if found and folder else source.file
        if owner != source.file:
            raise InputError(f"{found[0]} could be for {owner} or for {source.file}. {_SAY}")
        if len(found) > 1:
            problem = f"{source.file}: its annotations could be any of {quoted(map(str, found))}."
            return replace(source, problem=f"{problem} {_SAY}")
        return replace(source, annotations=next(iter(found), None))

    def _list_series(self, folder: Path) -> dict[Path, Path]:
        series = dicom.group_series(filter(self.limits.is_allowed, folder.iterdir()))
        return {one.path: files[0].path for files in series for one in files}

    def _list_annotations(self, folder: Path, is_below: bool) -> dict[str, set[Path]]:
        # The folder of a slide that was named may be missing, or not allowed to be listed.
        beside = folder.glob("*") if self.limits.is_allowed(folder) else ()
        files = files_in(folder, self.limits) if is_below else beside
        named = (file for file in files if _annotation_names(file) and self.limits.is_allowed(file))
        return _index(named, _annotation_names)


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
