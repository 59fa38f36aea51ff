import json
from dataclasses import asdict

import typer

from pcir_cli.arguments import Bundle, Data, FalseAlarmRate, Json, Layout, Runtime, Split
from pcir_cli.tables import echo_table


def evaluate(
    bundle: Bundle,
    data: Data,
    as_json: Json = False,
    false_alarm_rate: FalseAlarmRate = None,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Measure a bundle on labelled DATA, site by site, beside the trivial baseline."""
    from pcir import load
    from pcir.data import open_data, select_split
    from pcir.evaluation import as_table, caveats, score_rows, summarise
    from pcir.progress import track

    scorer = load(bundle, runtime=runtime, false_alarm_rate=false_alarm_rate)
    dataset = select_split(open_data(data, layout=layout), split, default="rest")
    typer.echo(dataset.description, err=True)
    outcomes = score_rows(scorer, track(list(dataset), "Scoring"))
    evaluation = summarise(scorer, outcomes)
    if as_json:
        typer.echo(json.dumps(asdict(evaluation), indent=2))
    else:
        echo_table(as_table(evaluation))
    typer.echo("\n".join(caveats(evaluation)), err=as_json)
