"""`pcir slide` and `pcir tile`: from whole slides to a worklist, or to a folder of patches."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pcir_cli import arguments
from pcir_cli.tables import echo

log = logging.getLogger(__name__)

Slides = Annotated[
    list[Path], Argument(metavar="SLIDES...", help="Slide files, folders or a slide manifest.")
]
SlideMpp = Annotated[
    float | None, Option(metavar="X", help="µm per pixel of the slides that do not record it.")
]


def slide(
    bundle: arguments.Bundle,
    slides: Slides,
    out: Annotated[
        Path, Option(metavar="FOLDER", help="Gets worklist.csv and a folder for each slide.")
    ],
    site: arguments.Site = None,
    min_age: Annotated[
        float, Option(metavar="MINUTES", help="Leave slides written this lately for the next run.")
    ] = 0,
    false_alarm_rate: arguments.FalseAlarmRate = None,
    force: arguments.Force = False,
    slide_mpp: SlideMpp = None,
    model_mpp: Annotated[
        float | None, Option(metavar="X", help="The model's µm per pixel. Default: the bundle's.")
    ] = None,
    layout: arguments.Layout = None,
    columns: arguments.Columns = None,
    encoding: arguments.Encoding = None,
    slide_folder: arguments.SlideFolder = None,
    annotations: arguments.Annotations = None,
    runtime: arguments.Runtime = "auto",
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread over Ray: local, auto or HOST:PORT.")
    ] = None,
) -> None:
    """Score whole slides into a worklist.

    Each slide gets a verdict, a check of its quality, a heat map and GeoJSON for QuPath. Run again,
    the command scores only what is new.

    \b
    Example:
      pcir slide model/ scans/ --out results/ --site utrecht
    """
    given = dict(locals())  # The Python call has the same arguments.
    from pcir.slides import score_slides

    worklist = score_slides(**given)
    failed = [entry.message for entry in worklist.entries if entry.quality == "failed"]
    if (scored := len(worklist.entries) - len(failed)) or not failed:
        resumed = f", {worklist.resumed:,} of them in an earlier run" if worklist.resumed else ""
        summary = f"Slides scored: {scored:,}{resumed}. The worklist is {out / 'worklist.csv'}."
        echo(f"{worklist}\n{summary}".lstrip())
    _raise_for_failures(failed, len(worklist.entries))


def tile(
    slides: Slides,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the tiles and their manifest.")],
    mpp: Annotated[float, Option(metavar="X", help="µm per pixel of the tiles.")],
    site: arguments.Site = None,
    tile_size: Annotated[int, Option(metavar="PX", help="A tile's side.")] = 96,
    max_tiles: Annotated[
        int | None, Option(metavar="N", help="At most this many a slide and label, spread evenly.")
    ] = None,
    slide_mpp: SlideMpp = None,
    force: arguments.Force = False,
    normal: arguments.Normal = None,
    all_normal: arguments.AllNormal = False,
    layout: arguments.Layout = None,
    columns: arguments.Columns = None,
    encoding: arguments.Encoding = None,
    slide_folder: arguments.SlideFolder = None,
    annotations: arguments.Annotations = None,
    icc: Annotated[
        Literal["ignore", "srgb"], Option(help="Ignore slides' ICC profiles, or convert to sRGB.")
    ] = "ignore",
) -> None:
    """Cut whole slides into patches to train on.

    Run again into the same folder, it adds slides and writes the manifest afresh.

    \b
    Example:
      pcir tile slides.csv --out tiles/ --mpp 1 --max-tiles 500
    """
    given = dict(locals())  # The Python call has the same arguments.
    import pcir
    from pcir.data import MANIFEST
    from pcir.display import text_table

    tiled = pcir.tile(**given)
    rows = [[s.folder, f"{s.tiles:,}", "now" if s.is_new else "before"] for s in tiled if s.folder]
    if rows:
        echo(text_table([["slide", "tiles", "cut"], *rows]))
    # A slide that was left out may still have tiles there, under a diagnosis that was corrected.
    if len(rows) == len(tiled) and (out / MANIFEST).exists():
        policy = "" if icc == "ignore" else f" --icc {icc}"
        command = f"pcir train {shlex.quote(str(out / MANIFEST))}{policy} --out BUNDLE"
        echo(f"Train on the tiles with: {command}")
    _raise_for_failures([one.message for one in tiled if not one.folder], len(tiled))


def _raise_for_failures(failed: Sequence[str | None], total: int) -> None:
    """Name each slide that failed with its cause, and end with an `InputError` if there is one."""
    from pcir.errors import InputError

    if failed and total == 1:
        raise InputError(failed[0])
    for message in failed:
        log.warning("%s", message)
    if failed:
        raise InputError(f"{len(failed)} of {total} slides were left out, for the reasons above.")
