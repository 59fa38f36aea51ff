import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pcir_cli import arguments as shared
from pcir_cli.tables import echo

if TYPE_CHECKING:
    import pcir

Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write a page with plots and patches.")
]


@shared.reads_data
def evaluate(
    bundle: shared.Bundle,
    data: shared.Data,
    as_json: shared.AsJson = False,
    report: Report = None,
    site: shared.Site = None,
    false_alarm_rate: shared.FalseAlarmRate = None,
    runtime: shared.Runtime = "auto",
    force: shared.Force = False,
    **options: Any,
) -> None:
    """Measure a model on labelled patches or diagnosed slides.

    It reports by site, slide and patient, beside the best simple colour statistic.

    \b
    Example:
      pcir evaluate model valid.csv --report valid.html
    """
    import pcir

    options.update(site=site, false_alarm_rate=false_alarm_rate, runtime=runtime, force=force)
    _echo_figures(pcir.evaluate(bundle, data, report=report, **options), as_json=as_json)


@shared.reads_data
def compare(
    a: Annotated[Path, Argument(metavar="A", help="The bundle in service.")],
    b: Annotated[Path, Argument(metavar="B", help="The candidate bundle.")],
    data: shared.Data,
    as_json: shared.AsJson = False,
    report: Report = None,
    site: shared.Site = None,
    false_alarm_rate: shared.FalseAlarmRate = None,
    runtime: shared.Runtime = "auto",
    force: shared.Force = False,
    **options: Any,
) -> None:
    """Compare two models on the same patches or slides.

    By site, it gives the paired difference in AUROC of patches and of slides, sensitivity, and how
    often the two disagree. --json lists those patches, and --report shows them.

    \b
    Example:
      pcir compare model retrained valid.csv --report switch.html
    """
    import pcir

    options.update(site=site, false_alarm_rate=false_alarm_rate, runtime=runtime, force=force)
    _echo_figures(pcir.compare(a, b, data, report=report, **options), as_json=as_json)


def _echo_figures(result: "pcir.Evaluation | pcir.Comparison", *, as_json: bool) -> None:
    """Print tables and notes, or else JSON, with the notes on standard error."""
    if as_json:
        echo(json.dumps(result.to_dict(), indent=2))
        echo("\n".join(result.notes()), err=True)
    else:
        echo(str(result))
