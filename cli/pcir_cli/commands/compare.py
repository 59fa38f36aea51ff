from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from pcir_cli.arguments import AsJson, Data, FalseAlarmRate, Force, Runtime, Site
from pcir_cli.commands.evaluate import Report, echo_figures
from pcir_cli.reading import reads_data


@reads_data
def compare(
    a: Annotated[Path, Argument(metavar="A", help="The bundle in service.")],
    b: Annotated[Path, Argument(metavar="B", help="The candidate bundle.")],
    data: Data,
    as_json: AsJson = False,
    report: Report = None,
    site: Site = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    force: Force = False,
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
    echo_figures(pcir.compare(a, b, data, report=report, **options), as_json=as_json)
