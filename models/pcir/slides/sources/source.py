"""One slide, and what SLIDES says of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path

from pcir.data import DEFAULT_SITE, Facts, Row
from pcir.errors import InputError
from pcir.slides.annotations import read_annotations
from pcir.slides.annotations.outlines import Annotations
from pcir.slides.readers import Box, IccPolicy, dicom, open_slide
from pcir.slides.tiling.grid import Grid

CheckPath = Callable[[Path], None]

_OF_A_ROW = {one.name for one in fields(Row)} - {"path"}


@dataclass(frozen=True)
class SlideSource:
    """A slide, or one tile of it, as it was listed. `path` and `diagnosis` are as written."""

    path: str
    file: Path
    site: str = DEFAULT_SITE
    slide: str | None = None  # The user's own id.
    patient: str | None = None
    diagnosis: str = ""
    label: bool | None = None  # What the row says of its slide, tile or patch, if labels were read.
    slide_label: bool | None = None
    is_selected: bool = False
    split: str | None = None
    mpp: float | None = None  # It overrides what the file records, whereas the next only fills in.
    default_mpp: float | None = None
    annotations: Path | None = None
    box: Box | None = None  # The one tile that a path of the form SLIDE#xywh=X,Y,W,H names.
    place: str = ""  # The manifest's line, for messages.
    problem: str | None = None  # Why it cannot be opened, where listing has found that out.

    def facts(self) -> Facts:
        """Return what was said of it that a patch's row also holds."""
        return {k: v for k, v in vars(self).items() if k in _OF_A_ROW and v is not None}

    def whole_label(self, all_normal: bool) -> bool | None:
        """Return a whole slide's diagnosis, which either column of a manifest may give."""
        said = {self.label, self.slide_label, False if all_normal else None} - {None}
        if len(said) > 1:
            raise InputError(
                f"{self.place or self.path}: the slide is called both normal and anomalous"
                f"{', counting --all-normal' * all_normal}. Give it one diagnosis."
            )
        return said.pop() if said else None

    @contextmanager
    def open(self, icc: IccPolicy, side: int, mpp: float) -> Iterator[tuple[Grid, Annotations]]:
        """Open the slide as a grid of tiles of `side` pixels at `mpp`, with its annotations."""
        if self.problem or self.box:
            raise InputError(self.problem or f"{self.path} names one tile, not a slide.")
        with open_slide(self.file, self.mpp, icc, default_mpp=self.default_mpp) as slide:
            yield Grid.over(slide, side, mpp), read_annotations(self.annotations, slide)

    def stamp(self) -> tuple[int, int] | None:
        """Return the file's size and its time in ns, or None if it is not there."""
        with suppress(OSError):
            return (status := self.file.stat()).st_size, status.st_mtime_ns
        return None

    def is_being_written(self, minutes: float) -> bool:
        """Tell whether the file, or a part of a MIRAX or DICOM slide, was written so lately."""
        if not minutes or not self.file.is_file():
            return False
        parts = [self.file, *(instance.path for instance in dicom.series_of(self.file))]
        if self.file.suffix.casefold() == ".mrxs":
            parts += self.file.with_suffix("").glob("*")
        with suppress(FileNotFoundError):  # A part that is being copied may be renamed.
            return max(part.stat().st_mtime for part in parts) > time.time() - 60 * minutes
        return True
