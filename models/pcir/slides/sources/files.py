"""Finding slides' files in a folder, and finding a slide or its annotations by name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pcir.data import Limits, quoted, walk
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES
from pcir.slides import annotations
from pcir.slides.readers import dicom
from pcir.slides.readers.suffixes import SCANNER_SUFFIXES, TIFF_SUFFIXES

SLIDE_SUFFIXES = SCANNER_SUFFIXES | TIFF_SUFFIXES | IMAGE_SUFFIXES | {".dcm"}
PICTURE_SUFFIXES = IMAGE_SUFFIXES - TIFF_SUFFIXES
_FEATURES = re.compile(r"(?i)\.(h5|pt)$")  # STAMP's tables name each slide's file of features.

Names = dict[str, list[Path]]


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
    """Looks into folders for one listing of SLIDES, and into each of them only once.

    Attributes:
        skipped: The files that `slides_in` passed over, by reason.
    """

    def __init__(self, limits: Limits) -> None:
        self.skipped: Counter[str] = Counter()
        self._limits = limits
        self._series: dict[Path, dict[Path, Path]] = {}
        self._slides: dict[Path, tuple[Names, Names]] = {}
        self._annotations: dict[Path, Names] = {}

    def slides_in(self, folder: Path) -> list[Path]:
        """Return one file for each slide in and below a folder."""
        scans, pictures, others = [], [], 0
        for file in files_in(folder, self._limits):
            suffix = file.suffix.casefold()
            if suffix in PICTURE_SUFFIXES:
                pictures.append(file)
            elif suffix in SLIDE_SUFFIXES or (not suffix[1:].isalpha() and _is_in_series(file)):
                scans.append(self.main_file(file))
            else:
                others += not file.name.casefold().endswith((*annotations.SUFFIXES, ".csv"))
        # Beside a scan, a picture is its thumbnail, its label or one of its parts.
        self.skipped["pictures beside slides"] += len(pictures) if scans else 0
        self.skipped["files of other kinds"] += others
        return list(dict.fromkeys(scans or pictures))

    def main_file(self, path: Path) -> Path:
        """Return the largest level's file for any file of a DICOM series, or for its folder."""
        if not self._limits.is_allowed(path) or not (path.is_dir() or dicom.is_dicom(path)):
            return path
        folder = path if path.is_dir() else path.parent
        if folder not in self._series:
            series = dicom.group_series(filter(self._limits.is_allowed, folder.iterdir()))
            self._series[folder] = {one.path: files[0].path for files in series for one in files}
        if folder != path:
            return self._series[folder].get(path, path)
        if len(mains := set(self._series[folder].values())) > 1:
            raise InputError(
                f"{path} holds {len(mains)} DICOM series. Name a file of the one that is meant."
            )
        return next(iter(mains), path)

    def slide_named(self, name: str, folder: Path) -> Path:
        """Return the slide in or below a folder that has a name, with or without its suffix."""
        if folder not in self._slides:
            files = self.slides_in(folder)
            self._slides[folder] = (
                _index((one, file) for file in files for one in names_of(file)),
                # The GDC puts a UUID after a slide's barcode.
                _index((file.name.partition(".")[0], file) for file in files),
            )
        key = _key(_FEATURES.sub("", name))
        found = next(filter(None, (names.get(key) for names in self._slides[folder])), [])
        if len(found) > 1:
            raise InputError(
                f'"{name}" could be any of {quoted(map(str, found), 4)}. Give its path.'
            )
        if not found:
            raise InputError(
                f'no slide in {folder} is named "{name}". Give the slides\' folder with '
                "--slide-folder."
            )
        return found[0]

    def annotations_named(self, names: Iterable[str], folder: Path, *, below: bool) -> Path | None:
        """Return the annotation file that has one of a slide's names, in a folder or `below` it."""
        if folder not in self._annotations:
            # The folder of a slide that was named may be missing, or not allowed to be listed.
            beside = folder.glob("*") if self._limits.is_allowed(folder) else ()
            self._annotations[folder] = _index(
                (file.name[: -len(suffix)], file)
                for file in (files_in(folder, self._limits) if below else beside)
                for suffix in annotations.SUFFIXES
                if file.name.casefold().endswith(suffix) and self._limits.is_allowed(file)
            )
        files = {file for name in names for file in self._annotations[folder].get(_key(name), ())}
        if len(found := sorted(filter(annotations.holds_annotations, files))) > 1:
            raise InputError(
                f"its annotations could be any of {quoted(map(str, found), 4)}. Remove all but "
                'one, or name it in a slide manifest\'s column "annotations".'
            )
        return found[0] if found else None


def names_of(file: Path) -> list[str]:
    """Return the names that a slide goes by. A DICOM series also has its folder's."""
    names = [file.name, file.stem, re.sub(r"(?i)\.ome$", "", file.stem)]
    is_dicom = file.suffix.casefold() not in SLIDE_SUFFIXES - {".dcm"}
    return [*names, file.parent.name] if is_dicom else names


def _is_in_series(file: Path) -> bool:
    return file.name != "DICOMDIR" and dicom.is_dicom(file)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _index(named: Iterable[tuple[str, Path]]) -> Names:
    index = defaultdict[str, dict[Path, None]](dict)
    for name, file in named:
        index[_key(name)][file] = None
    return {name: list(files) for name, files in index.items()}
