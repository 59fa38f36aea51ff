from typing import Annotated

import typer

from pcir_cli.arguments import Bundle, Data, Layout, OutBundle, Runtime, Split


def calibrate(
    bundle: Bundle,
    data: Data,
    site: Annotated[str, typer.Option(metavar="NAME", help="The site that DATA is from.")],
    out: OutBundle,
    max_patches: Annotated[
        int, typer.Option(metavar="N", min=1, help="Use at most N patches, spread over slides.")
    ] = 2000,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Give a site its own threshold and drift reference, from its own normal patches."""
    from pcir import load
    from pcir.calibration.new_site import calibrate_site
    from pcir.data import open_data, select_split

    scorer = load(bundle, runtime=runtime)
    dataset = select_split(open_data(data, layout=layout), split, default="train")
    calibrate_site(scorer, dataset, site, out, max_patches=max_patches)
    typer.echo(f"Wrote {out}", err=True)
