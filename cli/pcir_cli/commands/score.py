from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from pcir_cli import arguments
from pcir_cli.tables import echo

_large = partial(Option, rich_help_panel="Large runs")


def score(
    bundle: arguments.Bundle,
    data: arguments.Data,
    out: Annotated[str, Option(metavar="FILE", help="A .csv or .parquet file, or its URL.")],
    site: arguments.Site = None,
    heatmaps: Annotated[
        str | None, Option(metavar="FOLDER", help="Also write each patch's heat map as a PNG.")
    ] = None,
    false_alarm_rate: arguments.FalseAlarmRate = None,
    runtime: arguments.Runtime = "auto",
    force: arguments.Force = False,
    layout: arguments.Layout = None,
    columns: arguments.Columns = None,
    encoding: arguments.Encoding = None,
    split: arguments.Split = None,
    work: Annotated[
        Path | None, _large(metavar="FOLDER", help="For unfinished work. Default: beside --out.")
    ] = None,
    ray: Annotated[
        str | None, _large(metavar="ADDRESS", help="Score on Ray: HOST:PORT, auto or local.")
    ] = None,
) -> None:
    """Score every patch of DATA into a table.

    If it is interrupted, the same command resumes.

    \b
    Example:
      pcir score model tiles/ --site leiden --out scores.csv
    """
    options = dict(locals())  # Each is the keyword of its name in the Python call.
    import pcir

    echo(str(pcir.score(**options)))
