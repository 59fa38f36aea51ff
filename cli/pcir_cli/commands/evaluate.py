import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pcir_cli.arguments import (
    AsJson,
    Bundle,
    Data,
    FalseAlarmRate,
    Layout,
    Normal,
    Runtime,
    Site,
    Split,
)
from pcir_cli.tables import echo

if TYPE_CHECKING:
    import pcir

ModelMpp = Annotated[
    float | None,
    Option(metavar="MPP", help="For slides: µm per pixel of a model that does not record it."),
]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write a page with plots and patches.")
]


def evaluate(
    bundle: Bundle,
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
    """Measure a model on labelled patches or slides.

    It reports by site, slide and patient, beside the best simple colour statistic.

    \b
    Example:
      pcir evaluate model valid.csv --report valid.html
    """
    import pcir

    evaluation = pcir.evaluate(
        bundle,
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
    echo_figures(evaluation, as_json=as_json)


def echo_figures(result: "pcir.Evaluation | pcir.Comparison", *, as_json: bool) -> None:
    """Print tables and notes, or else JSON, with the notes on standard error."""
    if as_json:
        echo(json.dumps(result.to_dict(), indent=2))
        echo("\n".join(result.notes()), err=True)
    else:
        echo(str(result))
