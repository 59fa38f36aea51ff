from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pcir_cli.arguments import Bundle, FalseAlarmRate, Runtime
from pcir_cli.tables import echo_table

if TYPE_CHECKING:
    from pcir.slides.score import SlideSummary

Slides = Annotated[list[Path], Argument(metavar="SLIDE...", help="Files that OpenSlide reads.")]
SlideSite = Annotated[str | None, Option(help="The hospital or scanner of these slides.")]
SlideMpp = Annotated[
    float | None, Option(help="µm a pixel of every slide, in place of what its file records.")
]


def slide(
    bundle: Bundle,
    slides: Slides,
    out: Annotated[Path, Option(metavar="FOLDER", help="Gets a folder for each slide.")],
    site: SlideSite = None,
    slide_mpp: SlideMpp = None,
    model_mpp: Annotated[
        float | None, Option(help="µm a pixel of the model's input. Default: the bundle's.")
    ] = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
) -> None:
    """Score whole slides: a tile table, heat map, QuPath GeoJSON and summary for each."""
    from pcir import load
    from pcir.batch.output import check_folder
    from pcir.data.sites import site_name
    from pcir.slides import resolution
    from pcir.slides.score import score_slide
    from pcir.slides.series import each_slide

    resolution.check_mpp(slide_mpp, "--slide-mpp")
    scorer = load(bundle, runtime=runtime, false_alarm_rate=false_alarm_rate)
    mpp = resolution.model_mpp(scorer.bundle, model_mpp)
    check_folder(out)
    work = partial(score_slide, scorer, out=out, mpp=mpp, site=site_name(site))
    summaries = []
    try:
        for summary in each_slide(slides, slide_mpp, work):
            summaries.append(summary)
    finally:
        if summaries:
            _echo_summaries(summaries, out, scorer.false_alarm_rate)


def _echo_summaries(summaries: list["SlideSummary"], out: Path, false_alarm_rate: float) -> None:
    rows = [["slide", "tiles", "flagged", "normal slides as high"]]
    for summary in sorted(summaries, key=lambda summary: -(summary.flagged_share or 0)):
        share = f" ({summary.flagged_share:.1%})" if summary.tiles else ""
        rank = f"{summary.rank.as_high} of {summary.rank.slides}" if summary.rank else "unknown"
        rows.append([summary.slide, f"{summary.tiles:,}", f"{summary.flagged:,}{share}", rank])
    echo_table(rows)
    typer.echo(
        f"Wrote a folder for each to {out}. "
        f"Normal slides have {100 * false_alarm_rate:g}% of their tiles flagged on average."
    )
    if not summaries[0].calibrated:
        typer.echo(
            f'Site "{summaries[0].site}" is not calibrated, so that rate may not hold. '
            "Name a known site with --site, or add one with `pcir calibrate`."
        )
