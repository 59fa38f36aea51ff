"""Which DICOM files make one slide."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pcir.slides.readers.pyramid import Size

_TAGS = ("SeriesInstanceUID", "ImageType", "TotalPixelMatrixColumns", "TotalPixelMatrixRows")


@dataclass(frozen=True)
class Instance:
    """One file of a whole-slide series: a level, or a label, overview or thumbnail."""

    path: Path
    series: str
    is_level: bool
    size: Size


def is_dicom(path: Path) -> bool:
    """Tell a DICOM file by its contents, since archives often store them with no suffix."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def read_instance(path: Path) -> Instance | None:
    """Read a file's header, or return None if it is no DICOM whole-slide image."""
    if not is_dicom(path):
        return None
    import pydicom

    # Its warnings quote the values that break the standard, which may be a patient's.
    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").setLevel(logging.CRITICAL)
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_TAGS))
        return Instance(
            path=path,
            series=str(header.SeriesInstanceUID),
            is_level=header.ImageType[2] == "VOLUME",
            size=(int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)),
        )
    except Exception:  # noqa: BLE001 - pydicom meets damage with many types of error.
        return None


def group_series(files: Iterable[Path]) -> list[list[Instance]]:
    """Group the files of one folder by series. Each series starts with its largest level."""
    series = defaultdict(list)
    for instance in filter(None, map(read_instance, sorted(files))):
        series[instance.series].append(instance)
    return [
        sorted(instances, key=lambda instance: (not instance.is_level, -instance.size[0]))
        for instances in series.values()
    ]


def series_of(path: Path) -> list[Instance]:
    """Return the series that a file belongs to, which is empty if the file is not in one."""
    candidates = group_series(path.parent.iterdir()) if is_dicom(path) else []
    return next((one for one in candidates if any(path == each.path for each in one)), [])
