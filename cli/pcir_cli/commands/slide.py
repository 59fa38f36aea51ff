"""`pcir slide`: from whole slides to a worklist."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pcir.errors import InputError
from pcir_cli.arguments import Bundle, FalseAlarmRate, Runtime
from pcir_cli.tables import echo, echo_table

if TYPE_CHECKING:
    from pcir.slides import Worklist

log = logging.getLogger(__name__)

Slides = Annotated[
    list[Path], Argument(metavar="SLIDES...", help="Slide files, folders or a slide manifest.")
]
SlideSite = Annotated[
    str | None, Option(metavar="NAME", help="The hospital or scanner of every slide.")
]
SlideMpp = Annotated[
    float | None,
    Option(metavar="X", help="µm per pixel of every slide, in place of what its file records."),
]

_SHOWN_SLIDES = 50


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
    )
    _echo_worklist(worklist, out)
    failed = [(e.path, e.message) for e in worklist.entries if e.quality == "failed"]
    raise_for_failures(failed, len(worklist.entries))


def raise_for_failures(failed: Sequence[tuple[str, str | None]], total: int) -> None:
    """Name each slide that failed with its cause, and end with an `InputError` if there is one."""
    if failed and total == 1:
        raise InputError(failed[0][1])
    for _, message in failed:
        log.warning("%s", message)
    if failed:
        paths = ", ".join(path for path, _ in failed[:_SHOWN_SLIDES])
        raise InputError(f"{len(failed)} of {total} slides were left out: {paths}")


def _echo_worklist(worklist: "Worklist", out: Path) -> None:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    read = [entry for entry in worklist.entries if entry.quality != "failed"]
    if not read:
        return
    rows = [["slide", "quality", "slide score", "p", "tiles", "flagged", "regions", "largest mm"]]
    rows += [
        [
            *(entry.slide, entry.quality),
            *(shown(entry.slide_score, ".2f"), shown(entry.p_value, ".3f")),
            *(shown(entry.tiles, ","), shown(entry.flagged_share, ".1%")),
            *(shown(entry.regions, ","), shown(entry.largest_region_mm, ".2f")),
        ]
        for entry in read[:_SHOWN_SLIDES]
    ]
    echo_table(rows)
    for entry in [entry for entry in read if entry.quality != "ok"][:_SHOWN_SLIDES]:
        echo(f"{entry.slide}: {entry.quality}. {entry.message}")
    for site, report in worklist.drift.items():
        if report.state == "drift":
            echo(f'Site "{site}" is in drift. {report.message or ""}')
        if not report.calibrated:
            echo(
                f'Site "{site}" is not calibrated, so the false-alarm rate may not hold. '
                "Name a known site with --site, or add one with `pcir calibrate`."
            )
    resumed = f", of which {worklist.resumed:,} were scored before" if worklist.resumed else ""
    echo(f"Wrote {out / 'worklist.csv'} and a folder for each of {len(read):,} slides{resumed}.")
