"""Finds a job's data, and opens it as patches within the folders that the job may read."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pcir.data import ArrayImage, Dataset, Limits, Row, open_data, site_name
from pcir.errors import InputError
from pcir_serving.jobs.confinement import AllowedRoots, ConfinedImage
from pcir_serving.jobs.schemas import JobRequest
from pcir_serving.settings import MIB, Settings

_MANIFESTS = ("manifest.csv", "manifest.tsv")
_MAX_MANIFEST_MIB = 64


def data_in(unpacked: Path, request: JobRequest, known_sites: Collection[str]) -> Path:
    """Return an upload's one slide, or its manifest, or else its folder."""
    if request.slide_file:
        return unpacked / request.slide_file
    if request.layout:
        return unpacked
    entries = [p for p in unpacked.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    # Packing a folder leaves its own name around everything. That is no site, unless it is known.
    top = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    manifests = [p for p in top.iterdir() if p.name.casefold() in _MANIFESTS and p.is_file()]
    if manifest := min(manifests, default=None):
        if manifest.stat().st_size > _MAX_MANIFEST_MIB * MIB:
            raise InputError(f"{manifest} is over {_MAX_MANIFEST_MIB} MiB. Split it up.")
        return manifest
    with suppress(InputError):  # The folder's name could be no site's.
        return unpacked if site_name(top.name) in known_sites else top
    return top


def open_confined(
    path: Path,
    roots: AllowedRoots,
    request: JobRequest,
    settings: Settings,
    known_sites: Collection[str],
    pause: Callable[[], None],
) -> Dataset:
    """Open DATA as `pcir score` does. `pause` is called often, and may wait or raise."""
    limits = Limits(allows=roots.allows, check_cancelled=pause)
    dataset = open_data(path, request.declared(), labels=False, sites=known_sites, limits=limits)
    dataset = dataset.at(request.site or None)

    def rows() -> Iterator[Row]:
        sites: set[str] = set()
        for row in dataset:
            pause()  # Going through rows holds the interpreter's lock, which live requests need.
            sites.add(row.site)
            if len(sites) > settings.max_sites:  # Each has its place in the stored summary.
                raise InputError(
                    f"The data names over {settings.max_sites} sites. If they are slides, say so "
                    "with --layout, or give one site for all."
                )
            if isinstance(row.image, ArrayImage):  # Its file was checked when it was opened.
                yield row
            else:
                image = ConfinedImage(row.image, roots, settings.max_request_bytes)
                yield replace(row, image=image)

    return replace(dataset, rows=rows)
