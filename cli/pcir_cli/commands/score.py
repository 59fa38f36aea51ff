from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pcir_cli.arguments import Bundle, Data, FalseAlarmRate, Layout, Runtime, Site, Split
from pcir_cli.tables import echo_table

if TYPE_CHECKING:
    from pcir.batch import BatchSummary


def score(
    bundle: Bundle,
    data: Data,
    out: Annotated[str, Option(metavar="FILE", help="A .csv or .parquet file, or its URL.")],
    site: Site = None,
    heatmaps: Annotated[
        str | None, Option(metavar="FOLDER", help="Also write each patch's heat map as a PNG.")
    ] = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
    work: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Where unfinished work is kept. Default: beside --out."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Score on a Ray cluster: HOST:PORT, auto or local."),
    ] = None,
) -> None:
    """Score every row of DATA. If it is interrupted, the same command resumes."""
    from pcir import load
    from pcir.batch import score_dataset
    from pcir.batch.ray import connect
    from pcir.data import open_data, select_split
    from pcir.parallel import INFERENCE_THREADS, available_cores
    from pcir.progress import progress_bar

    _refuse_overlap(data, out, heatmaps)
    scorer = load(
        bundle,
        runtime=runtime if ray is None else "cpu",
        false_alarm_rate=false_alarm_rate,
        threads=max(1, available_cores() // INFERENCE_THREADS),
    )
    dataset = select_split(open_data(data, layout=layout), split or "all", default="rest").at(site)
    typer.echo(dataset.description, err=True)
    if runtime == "auto" and scorer.bundle.metadata.precision == "int8":
        runtime = "cpu"  # Also where the cluster has GPUs.
    workers = nullcontext() if ray is None else connect(ray, runtime)
    with workers as cluster, progress_bar("Scoring") as progress:
        summary = score_dataset(
            scorer, dataset, out, work=work, heatmaps=heatmaps, progress=progress, cluster=cluster
        )
    _echo_summary(summary, out)


def _refuse_overlap(data: str, out: str, heatmaps: str | None) -> None:
    from pcir.data.urls import locate
    from pcir.errors import InputError

    source, table = locate(data).resolve(), locate(out).resolve()
    if source == table:
        raise InputError(f"--out {table} is DATA itself, which would be lost. Choose another.")
    if heatmaps is not None:
        folder = locate(heatmaps).resolve()
        if Path(str(folder)).is_relative_to(str(source)):
            raise InputError(
                f"--heatmaps {folder} is inside DATA, where the pictures would be taken for "
                "patches. Choose a folder outside it."
            )


def _echo_summary(summary: "BatchSummary", out: str) -> None:
    from pcir.data.urls import locate

    rows = [["site", "ok", "background", "rejected", "flagged", "calibrated", "drift"]]
    for name, site in summary.sites.items():
        share = f" ({site.flagged / site.ok:.1%})" if site.ok else ""
        causes = f" ({', '.join(site.drift.causes)})" if site.drift.causes else ""
        counts = [f"{count:,}" for count in (site.ok, site.background, site.rejected)]
        own = "yes" if site.calibrated else "no"
        rows.append([name, *counts, f"{site.flagged:,}{share}", own, site.drift.state + causes])
    echo_table(rows)
    resumed = f", {summary.resumed:,} of them from an interrupted run" if summary.resumed else ""
    noun = "row" if summary.rows == 1 else "rows"
    typer.echo(f"Wrote {summary.rows:,} {noun} to {locate(out)}{resumed}.")
    if any(site.rejected for site in summary.sites.values()):
        typer.echo('The column "message" says why each rejected patch could not be scored.')
    if not all(site.calibrated for site in summary.sites.values()):
        typer.echo(
            "At a site that is not calibrated, the false-alarm rate may not hold. "
            "Name a known site with --site, or add one with `pcir calibrate`."
        )
