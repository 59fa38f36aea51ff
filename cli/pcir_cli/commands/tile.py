"""`pcir tile`: from whole slides to a folder of patches."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from pcir_cli import arguments
from pcir_cli.commands.slide import SlideMpp, Slides, raise_for_failures
from pcir_cli.tables import echo, echo_table


def tile(
    slides: Slides,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the tiles and their manifest.")],
    mpp: Annotated[float, Option(metavar="X", help="µm per pixel of the tiles.")],
    site: arguments.Site = None,
    tile_size: Annotated[int, Option(metavar="PX", help="A tile's side.")] = 96,
    max_tiles: Annotated[
        int | None, Option(metavar="N", help="At most this many a slide and label, spread evenly.")
    ] = None,
    slide_mpp: SlideMpp = None,
    normal: arguments.Normal = None,
    all_normal: arguments.AllNormal = False,
    layout: arguments.Layout = None,
    columns: arguments.Columns = None,
    encoding: arguments.Encoding = None,
    slide_folder: arguments.SlideFolder = None,
    annotations: arguments.Annotations = None,
    icc: Annotated[
        Literal["ignore", "srgb"], Option(help="Ignore slides' ICC profiles, or convert to sRGB.")
    ] = "ignore",
) -> None:
    """Cut whole slides into patches to train on.

    Run again into the same folder, it adds slides and writes the manifest afresh.

    \b
    Example:
      pcir tile slides.csv --out tiles/ --mpp 1 --max-tiles 500
    """
    given = dict(locals())  # The Python call has the same arguments.
    import pcir
    from pcir.data import MANIFEST

    tiled = pcir.tile(**given)
    rows = [[s.folder, f"{s.tiles:,}", "now" if s.is_new else "before"] for s in tiled if s.folder]
    if rows:
        echo_table([["slide", "tiles", "cut"], *rows])
    if rows and (out / MANIFEST).exists():
        policy = "" if icc == "ignore" else f" --icc {icc}"
        command = f"pcir train {shlex.quote(str(out / MANIFEST))}{policy} --out BUNDLE"
        echo(f"Train on the tiles with: {command}")
    raise_for_failures([one.message for one in tiled if not one.folder], len(tiled))
