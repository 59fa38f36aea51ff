import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pcir_cli.commands.slide import SlideMpp, Slides, SlideSite
from pcir_cli.tables import echo_table

if TYPE_CHECKING:
    from pcir.slides.extract import Cut


def tile(
    slides: Slides,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the tiles and their manifest.")],
    mpp: Annotated[float, Option(help="µm a pixel of the tiles.")],
    site: SlideSite = None,
    tile_size: Annotated[int, Option(metavar="PX", min=16, max=4096, help="A tile's side.")] = 96,
    max_tiles: Annotated[
        int | None,
        Option(metavar="N", min=1, help="At most this many a slide, spread over its tissue."),
    ] = None,
    slide_mpp: SlideMpp = None,
) -> None:
    """Cut slides into patches to train on. Running it again adds to the manifest."""
    from pcir.batch.output import check_folder
    from pcir.data.open import MANIFEST
    from pcir.data.sites import site_name
    from pcir.slides.extract import Tiling, check_scale, cut_slide
    from pcir.slides.manifest import add_slides, check_addition, listed_sites
    from pcir.slides.resolution import check_mpp
    from pcir.slides.series import each_slide

    check_mpp(mpp, "--mpp")
    check_mpp(slide_mpp, "--slide-mpp")
    site, tiling = site_name(site), Tiling(mpp, tile_size, max_tiles)
    check_folder(out)
    check_scale(out, tiling)
    check_addition(out, site)
    listed = listed_sites(out / MANIFEST)
    work = partial(cut_slide, out=out, tiling=tiling, site=site, listed=listed)
    cuts = []
    try:
        for cut in each_slide(slides, slide_mpp, work):
            cuts.append(cut)
    finally:
        if cuts:
            check_scale(out, tiling)  # Another run may have begun at the same time.
            add_slides(out, [cut.slide for cut in cuts], site)
            _echo_cuts(cuts, out / MANIFEST, mpp)


def _echo_cuts(cuts: list["Cut"], manifest: Path, mpp: float) -> None:
    rows = [[cut.slide, f"{cut.tiles:,}", "now" if cut.is_new else "before"] for cut in cuts]
    echo_table([["slide", "tiles", "cut"], *rows])
    if manifest.exists():
        command = f"pcir train {shlex.quote(str(manifest))} --mpp {mpp:g} --out BUNDLE"
        typer.echo(f"If these slides are normal, train on them with: {command}")
