import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pcir_cli.arguments import Bundle, Data, FalseAlarmRate, Json, Layout, Runtime, Site, Split
from pcir_cli.tables import echo_table


def evaluate(
    bundle: Bundle,
    data: Data,
    as_json: Json = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", dir_okay=False, help="Also write a page with plots."),
    ] = None,
    site: Site = None,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Measure a bundle on labelled DATA, site by site, beside the trivial baseline."""
    from pcir import load
    from pcir.data import open_data, select_split
    from pcir.evaluation.evaluate import as_table, caveats, score_rows, summarise
    from pcir.progress import track

    if report:
        _check_report(report)
    scorer = load(bundle, runtime=runtime, false_alarm_rate=false_alarm_rate)
    dataset = select_split(open_data(data, layout=layout), split, default="rest").at(site)
    typer.echo(dataset.description, err=True)
    outcomes = score_rows(scorer, track(list(dataset), "Scoring"))
    evaluation = summarise(scorer, outcomes)
    if as_json:
        typer.echo(json.dumps(asdict(evaluation), indent=2))
    else:
        echo_table(as_table(evaluation))
    typer.echo("\n".join(caveats(evaluation)), err=as_json)
    if report:
        from pcir.evaluation.report import render_report

        report.write_text(render_report(scorer, Path(data).name, outcomes, evaluation), "utf-8")
        typer.echo(f"Wrote {report}", err=True)


def _check_report(report: Path) -> None:
    from pcir.errors import InputError, require

    for module in ("matplotlib", "sklearn"):
        require(module, extra="train", purpose="A report")
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} is not an HTML file. End its name with .html.")
    report.parent.mkdir(parents=True, exist_ok=True)
