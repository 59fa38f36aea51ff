"""One slide, and what SLIDES says of it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pcir.data import DEFAULT_SITE
from pcir.errors import InputError
from pcir.slides.readers import Box, IccPolicy, Slide, dicom, open_slide

CheckPath = Callable[[Path], None]


class Stamp(NamedTuple):
    """What changes when a file is written."""

    size: int
    modified_ns: int


@dataclass(frozen=True)
class SlideSource:
    """A slide, or one tile of it, as it was listed.

    Attributes:
        path: As the user gave it.
        slide: The user's own id.
        diagnosis: As it was written. Only the commands that need labels read it.
        mpp: Overrides what the file records, whereas `default_mpp` only fills in.
        box: The one tile that a path of the form SLIDE#xywh=X,Y,W,H names.
        place: The manifest's line, for messages.
        problem: Why it cannot be opened, where listing has found that out.
    """

    path: str
    file: Path
    site: str = DEFAULT_SITE
    slide: str | None = None
    patient: str | None = None
    diagnosis: str = ""
    split: str | None = None
    mpp: float | None = None
    default_mpp: float | None = None
    annotations: Path | None = None
    box: Box | None = None
    place: str = ""
    problem: str | None = None

    def open(self, icc: IccPolicy) -> Slide:
        """Open the slide. Use it in a `with` block."""
        if self.problem:
            raise InputError(self.problem)
        return open_slide(self.file, self.mpp, icc, default_mpp=self.default_mpp)

    def stamp(self) -> Stamp | None:
        """Return the file's size and time, or None if it is not there."""
        with suppress(OSError):
            status = self.file.stat()
            return Stamp(status.st_size, status.st_mtime_ns)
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


def tile_path(slide: object, box: Box) -> str:
    """Return the path by which a manifest names one tile of a slide."""
    return f"{slide}#xywh={box.x},{box.y},{box.width},{box.height}"
