"""`pcir slide`: from whole slides to a worklist."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcir_cli.arguments import Bundle, FalseAlarmRate, Runtime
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
    Option(metavar="X", help="µm per pixel of the slides whose files do not record it."),
]

_NAMED_SLIDES = 50


def slide(
    bundle: Bundle,
    slides: Slides,
    out: Annotated[
        Path, Option(metavar="FOLDER", help="Gets worklist.csv and a folder for each slide.")
    ],
    site: SlideSite = None,
    slide_mpp: SlideMpp = None,
    model_mpp: Annotated[
        float | None,
        Option(metavar="X", help="µm per pixel of the model's input. Default: the bundle's."),
    ] = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Spread the slides over Ray: local, auto or HOST:PORT."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Use a model that its check found no better than chance.")
    ] = False,
) -> None:
    """Score whole slides into a worklist.

    Each slide gets a quality verdict, a slide score, a heat map and GeoJSON for QuPath. The same
    command resumes a run that was stopped.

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
        force=force,
    )
    failed = [(e.path, e.message) for e in worklist.entries if e.quality == "failed"]
    if scored := len(worklist.entries) - len(failed):
        resumed = f", {worklist.resumed:,} of them in an earlier run" if worklist.resumed else ""
        echo(str(worklist))
        echo(f"Slides scored: {scored:,}{resumed}. The worklist is {out / 'worklist.csv'}.")
    raise_for_failures(failed, len(worklist.entries))


def raise_for_failures(failed: Sequence[tuple[str, str | None]], total: int) -> None:
    """Name each slide that failed with its cause, and end with an `InputError` if there is one."""
    from pcir.errors import InputError

    if failed and total == 1:
        raise InputError(failed[0][1])
    for _, message in failed:
        log.warning("%s", message)
    if failed:
        paths = ", ".join(path for path, _ in failed[:_NAMED_SLIDES])
        raise InputError(f"{len(failed)} of {total} slides were left out: {paths}")
