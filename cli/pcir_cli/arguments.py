"""Arguments and options that mean the same in several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Bundle = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `pcir train` wrote.")]
Data = Annotated[
    str,
    Argument(metavar="DATA", help="A manifest, a folder, an image, an array file or a data set."),
]
OutBundle = Annotated[Path, Option(metavar="BUNDLE", help="Where to write the bundle.")]
Layout = Annotated[str | None, Option(help="What a folder's levels are, such as site/slide/label.")]
Normal = Annotated[
    str | None,
    Option(
        metavar="CLASS[,CLASS]",
        help="The normal classes among DATA's labels or folders. The rest are anomalous.",
    ),
]
Split = Annotated[str | None, Option(help="Which splits of DATA to take: names, or all.")]
Runtime = Annotated[str, Option(help="auto, cpu, cuda or tensorrt.")]
FalseAlarmRate = Annotated[
    float | None, Option(help="The share of normal patches to flag. Default: the bundle's.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Site = Annotated[str | None, Option(help="The site of every row, whatever DATA says.")]
