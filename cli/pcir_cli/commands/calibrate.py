from typing import Annotated

from typer import Option

from pcir_cli.arguments import Bundle, Data, Layout, Normal, OutBundle, Runtime, Split
from pcir_cli.commands.evaluate import ModelMpp
from pcir_cli.tables import echo


def calibrate(
    bundle: Bundle,
    data: Data,
    out: OutBundle,
    site: Annotated[
        str | None,
        Option(metavar="NAME", help="The site that DATA is from. Default: every site in DATA."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="A new name for the model.")
    ] = None,
    max_patches: Annotated[
        int, Option(metavar="N", min=1, help="Use at most N patches a site, spread over slides.")
    ] = 2000,
    normal: Normal = None,
    model_mpp: ModelMpp = None,
    runtime: Runtime = "auto",
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Give sites their own thresholds and drift references.

    DATA is their normal patches or slides. The bundle's other sites are kept.

    \b
    Examples:
      pcir calibrate model leiden-normals.csv --site leiden --out model
      pcir calibrate retrained all-sites.csv --out retrained
    """
    import pcir

    calibrated = pcir.calibrate(
        bundle,
        data,
        out,
        site=site,
        name=name,
        max_patches=max_patches,
        normal=normal,
        model_mpp=model_mpp,
        runtime=runtime,
        layout=layout,
        split=split,
    )
    echo(str(calibrated), err=True)
