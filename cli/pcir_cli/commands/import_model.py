from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pcir_cli import arguments as shared
from pcir_cli.tables import echo


def _of_graph(text: str, *names: str) -> object:
    return Option(*names, help=text, rich_help_panel="The graph, unless it is anomalib's")


@shared.reads_data
def import_model(
    graph: Annotated[Path, Argument(metavar="GRAPH.onnx", help="It scores anomalies higher.")],
    data: shared.Data,
    out: shared.OutBundle,
    name: Annotated[str | None, Option(help="The model's name. Default: the folder's.")] = None,
    tissue: Annotated[str | None, Option(help="What it is for, for the model card.")] = None,
    intended_use: Annotated[str | None, Option(help="For the model card.")] = None,
    mpp: Annotated[float | None, Option(help="µm per pixel of the patches or tiles.")] = None,
    tile_size: Annotated[int | None, Option(help="Default: the graph's input, or 96.")] = None,
    false_alarm_rate: Annotated[float, Option(help="The share of normal patches to flag.")] = 0.05,
    max_patches: Annotated[int, Option(help="The most normal patches at each site.")] = 2000,
    keep_patches: Annotated[int, Option(min=0, help="Keep N normals, to show the nearest.")] = 0,
    force: shared.Force = False,
    scaling: Annotated[
        str | None, _of_graph("Its input: 0-1, 0-255, imagenet or MEAN/STD.")
    ] = None,
    output: Annotated[str | None, _of_graph("The output that holds the score.")] = None,
    class_index: Annotated[int | None, _of_graph("The anomalous class, from 0.", "--class")] = None,
    embedding: Annotated[str | None, _of_graph("An output for drift and nearest normals.")] = None,
    **reading: Any,
) -> None:
    """Make a bundle of your own ONNX model, from DATA that it was not trained on.

    \b
    Example:
      pcir import model.onnx held-out.csv --out model
    """
    given = dict(locals())  # The Python call has the same arguments.

    import pcir

    bundle = pcir.import_model(**given.pop("reading"), **given)
    echo(f"Wrote {out}: revision {bundle.revision}.")
