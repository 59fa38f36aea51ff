from pathlib import Path
from typing import Annotated

from typer import Option

from pcir_cli.arguments import (
    Bundle,
    Columns,
    Data,
    Encoding,
    FalseAlarmRate,
    Force,
    Layout,
    Runtime,
    Site,
    Split,
)
from pcir_cli.tables import echo

_PANEL = "Large runs"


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
    force: Force = False,
    layout: Layout = None,
    columns: Columns = None,
    encoding: Encoding = None,
    split: Split = None,
    work: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Where unfinished work is kept. Default: beside --out.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Score on a Ray cluster: HOST:PORT, auto or local.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
) -> None:
    """Score every patch of DATA into a table.

    If it is interrupted, the same command resumes.

    \b
    Example:
      pcir score model tiles/ --site leiden --out scores.csv
    """
    import pcir

    table = pcir.score(
        bundle,
        data,
        out,
        site=site,
        heatmaps=heatmaps,
        false_alarm_rate=false_alarm_rate,
        runtime=runtime,
        force=force,
        layout=layout,
        columns=columns,
        encoding=encoding,
        split=split,
        work=work,
        ray=ray,
    )
    echo(str(table))
