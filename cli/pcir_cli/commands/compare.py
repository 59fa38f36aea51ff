from pathlib import Path
from typing import Annotated

from typer import Argument

from pcir_cli.arguments import AsJson, Data, FalseAlarmRate, Layout, Normal, Runtime, Site, Split
from pcir_cli.commands.evaluate import ModelMpp, Report, echo_figures


def compare(
    a: Annotated[Path, Argument(metavar="A", help="The bundle in service.")],
    b: Annotated[Path, Argument(metavar="B", help="The candidate bundle.")],
    data: Data,
    as_json: AsJson = False,
    report: Report = None,
    site: Site = None,
    normal: Normal = None,
    model_mpp: ModelMpp = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Compare two models on the same patches or slides.

    By site, it gives the paired difference in AUROC, sensitivity at matched false-positive rates,
    and how often the two disagree. --json lists those patches, and --report shows them.

    \b
    Example:
      pcir compare model retrained valid.csv --report switch.html
    """
    import pcir

    comparison = pcir.compare(
        a,
        b,
        data,
        report=report,
        site=site,
        normal=normal,
        model_mpp=model_mpp,
        false_alarm_rate=false_alarm_rate,
        runtime=runtime,
        layout=layout,
        split=split,
    )
    echo_figures(comparison, as_json=as_json)
