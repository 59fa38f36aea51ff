"""Which DICOM files make one slide."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_TAGS = ["SeriesInstanceUID", "ImageType", "TotalPixelMatrixColumns"]


class Instance(NamedTuple):
    """One file of a whole-slide series: a level, or a label, overview or thumbnail."""

    path: Path
    is_level: bool
    width: int


def is_dicom(path: Path) -> bool:
    """Tell a DICOM file by its contents, since archives often store them with no suffix."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(132)[128:] == b"DICM"
    return False


def group_series(files: Iterable[Path]) -> list[list[Instance]]:
    """Group the files of one folder by series. Each series starts with its largest level."""
    # pydicom's warnings quote the values that break the standard, which may be a patient's.
    warnings.filterwarnings("ignore", module="pydicom")
    series = defaultdict(list)
    for path in filter(is_dicom, sorted(files)):
        import pydicom

        logging.getLogger("pydicom").setLevel(logging.CRITICAL)
        with suppress(Exception):  # It is no whole-slide image, or its header is damaged.
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=[*_TAGS])
            is_level, width = header.ImageType[2] == "VOLUME", int(header.TotalPixelMatrixColumns)
            series[str(header.SeriesInstanceUID)].append(Instance(path, is_level, width))
    return [sorted(one, key=lambda file: (-file.is_level, -file.width)) for one in series.values()]


def series_of(path: Path) -> list[Instance]:
    """Return the series that a file belongs to, which is empty if the file is not in one."""
    candidates = group_series(path.parent.iterdir()) if is_dicom(path) else []
    return next((one for one in candidates if any(path == each.path for each in one)), [])
