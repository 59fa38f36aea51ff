from typing import Annotated, Any

from typer import Option

from pcir_cli.arguments import Bundle, Data, Force, OutBundle, Runtime, reads_data
from pcir_cli.tables import echo


@reads_data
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
    runtime: Runtime = "auto",
    force: Force = False,
    **options: Any,
) -> None:
    """Give sites their own thresholds and drift references.

    DATA is their normal patches or slides, or routine slides with no diagnoses.

    Among those it finds the normal ones. The bundle's other sites are kept.

    \b
    Examples:
      pcir calibrate model last-week/ --site leiden --out model
      pcir calibrate retrained all-sites.csv --out retrained
    """
    import pcir

    options.update(site=site, name=name, max_patches=max_patches, runtime=runtime, force=force)
    echo(str(pcir.calibrate(bundle, data, out, **options)), err=True)
