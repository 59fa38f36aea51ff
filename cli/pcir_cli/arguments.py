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
Runtime = Annotated[str, Option(help="auto, cpu, cuda or tensorrt.")]
FalseAlarmRate = Annotated[
    float | None, Option(help="The share of normal patches to flag. Default: the bundle's.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Site = Annotated[str | None, Option(help="The site of every row, whatever DATA says.")]
Force = Annotated[
    bool,
    Option("--force", help="Go on past a refusal that is there to protect you."),
]

DATA_PANEL = "Reading DATA"
Layout = Annotated[
    str | None,
    Option(
        metavar="LEVELS",
        help="What a folder's levels are, such as site/slide/label. _ skips one.",
        rich_help_panel=DATA_PANEL,
    ),
]
Columns = Annotated[
    str | None,
    Option(
        metavar="ROLE=HEADING[,...]",
        help="A table's columns, such as label=has_mets. The roles are path, site, label, slide, "
        "slide_label, patient, split, mpp, sampling and annotations.",
        rich_help_panel=DATA_PANEL,
    ),
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A table's text encoding, such as cp1250 or utf-16. Default: UTF-8.",
        rich_help_panel=DATA_PANEL,
    ),
]
Normal = Annotated[
    str | None,
    Option(
        metavar="CLASS[,CLASS]",
        help="The normal classes among DATA's labels or folders. The rest are anomalous.",
        rich_help_panel=DATA_PANEL,
    ),
]
AllNormal = Annotated[
    bool,
    Option("--all-normal", help="All of DATA is normal tissue.", rich_help_panel=DATA_PANEL),
]
Split = Annotated[
    str | None,
    Option(
        metavar="NAME[,NAME]",
        help="Which splits of DATA to take: names, or all.",
        rich_help_panel=DATA_PANEL,
    ),
]
SlideFolder = Annotated[
    Path | None,
    Option(
        metavar="FOLDER",
        help="Where the slides are that a table names by id. Default: beside the table.",
        rich_help_panel=DATA_PANEL,
    ),
]
Annotations = Annotated[
    Path | None,
    Option(
        metavar="FOLDER",
        help="Where slides' annotation files are, by name. Default: beside each slide.",
        rich_help_panel=DATA_PANEL,
    ),
]
