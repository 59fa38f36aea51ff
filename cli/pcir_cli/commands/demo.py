from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="Real, labelled tissue instead of synthetic."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FOLDER", help="Where the bundle, a patch and the report go.")
    ] = Path("demo"),
) -> None:
    """Train, then calibrate and serve for an unseen hospital.

    \b
    Example:
      pcir demo --data patches.csv
    """
    from pcir.errors import require

    require("lightning", extra="train", purpose="The demo")
    from pcir_cli.demo import run_demo

    run_demo(data, out)
