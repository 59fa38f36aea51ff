"""Which DICOM files make one slide, and the scale of each. OpenSlide reads their pixels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pcir.slides.readers.pyramid import Size, infer_downsample

_TAGS = [
    "SeriesInstanceUID",
    "ImageType",
    "Rows",
    "Columns",
    "TotalPixelMatrixColumns",
    "TotalPixelMatrixRows",
    "SharedFunctionalGroupsSequence",
]


@dataclass(frozen=True)
class Instance:
    """One file of a whole-slide series: a level, or a label, overview or thumbnail."""

    path: Path
    series: str
    is_level: bool
    size: Size
    stored_tile: Size
    spacing_mm: float | None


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
    import pydicom

    if not is_dicom(path):
        return None
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_TAGS))
        groups = header.get("SharedFunctionalGroupsSequence") or [{}]
        measures = groups[0].get("PixelMeasuresSequence") or [{}]
        spacing = measures[0].get("PixelSpacing")
        return Instance(
            path=path,
            series=str(header.SeriesInstanceUID),
            is_level=header.ImageType[2] == "VOLUME",
            size=(int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)),
            stored_tile=(int(header.Columns), int(header.Rows)),
            spacing_mm=float(spacing[1]) if spacing else None,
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


def downsamples(series: list[Instance]) -> dict[Size, float | None]:
    """Return the true scale of each level by its size, which may include padding."""
    base, *others = (instance for instance in series if instance.is_level)
    return {level.size: _downsample(base, level) for level in others} | {base.size: 1}


def _downsample(base: Instance, level: Instance) -> float | None:
    if not base.spacing_mm or not level.spacing_mm or level.spacing_mm <= base.spacing_mm:
        return infer_downsample(base.size, level.size, level.stored_tile)
    ratio = level.spacing_mm / base.spacing_mm
    # Spacings are stored with few digits, and a small error adds up across a slide.
    return round(ratio) if abs(ratio - round(ratio)) < 0.005 * ratio else ratio
