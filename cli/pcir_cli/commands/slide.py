"""`pcir slide`: from whole slides to a worklist."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcir_cli.arguments import (
    Annotations,
    Bundle,
    Columns,
    Encoding,
    FalseAlarmRate,
    Force,
    Layout,
    Runtime,
    SlideFolder,
)
from pcir_cli.tables import echo

log = logging.getLogger(__name__)

Slides = Annotated[
    list[Path], Argument(metavar="SLIDES...", help="Slide files, folders or a slide manifest.")
]
SlideSite = Annotated[
    str | None, Option(metavar="NAME", help="The hospital or scanner of every slide.")
]
SlideMpp = Annotated[
    float | None,
    Option(
        metavar="X",
        help="µm per pixel of the slides whose files do not record it.",
        rich_help_panel="Resolution",
    ),
]


def slide(
    bundle: Bundle,
    slides: Slides,
    out: Annotated[
        Path, Option(metavar="FOLDER", help="Gets worklist.csv and a folder for each slide.")
    ],
    site: SlideSite = None,
    min_age: Annotated[
        float,
        Option(
            metavar="MINUTES",
            min=0,
            help="Leave slides that were written more lately than this for the next run.",
        ),
    ] = 0,
    false_alarm_rate: FalseAlarmRate = None,
    force: Force = False,
    slide_mpp: SlideMpp = None,
    model_mpp: Annotated[
        float | None,
        Option(
            metavar="X",
            help="µm per pixel of the model's input. Default: the bundle's.",
            rich_help_panel="Resolution",
        ),
    ] = None,
    layout: Layout = None,
    columns: Columns = None,
    encoding: Encoding = None,
    slide_folder: SlideFolder = None,
    annotations: Annotations = None,
    runtime: Runtime = "auto",
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Spread the slides over Ray: local, auto or HOST:PORT.",
            rich_help_panel="Running",
        ),
    ] = None,
) -> None:
    """Score whole slides into a worklist.

    Each slide gets a verdict, a check of its quality, a heat map and GeoJSON for QuPath. Run again,
    the command scores only what is new.

    \b
    Example:
      pcir slide model/ scans/ --out results/ --site utrecht
    """
    from pcir.slides import score_slides

    worklist = score_slides(
        bundle,
        slides,
        out,
        site=site,
        slide_mpp=slide_mpp,
        model_mpp=model_mpp,
        false_alarm_rate=false_alarm_rate,
        runtime=runtime,
        ray=ray,
        min_age=min_age,
        force=force,
        layout=layout,
        columns=columns,
        encoding=encoding,
        slide_folder=slide_folder,
        annotations=annotations,
    )
    failed = [entry.message for entry in worklist.entries if entry.quality == "failed"]
    if (scored := len(worklist.entries) - len(failed)) or not failed:
        resumed = f", {worklist.resumed:,} of them in an earlier run" if worklist.resumed else ""
        summary = f"Slides scored: {scored:,}{resumed}. The worklist is {out / 'worklist.csv'}."
        echo(f"{worklist}\n{summary}".lstrip())
    raise_for_failures(failed, len(worklist.entries))


def raise_for_failures(failed: Sequence[str | None], total: int) -> None:
    """Name each slide that failed with its cause, and end with an `InputError` if there is one."""
    from pcir.errors import InputError

    if failed and total == 1:
        raise InputError(failed[0])
    for message in failed:
        log.warning("%s", message)
    if failed:
        raise InputError(f"{len(failed)} of {total} slides were left out, for the reasons above.")
