"""`pcir rollback`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcir_cli.arguments import Force
from pcir_cli.tables import echo


def rollback(
    url: Annotated[str, Argument(metavar="URL", help="The server.")] = "http://127.0.0.1:3000",
    force: Force = False,
    ca_file: Annotated[Path | None, Option(help="The server's certificate, to trust.")] = None,
) -> None:
    """Return a running server to the revision that it served before.

    A server with keys needs an admin key in PCIR_API_KEY.
    """
    from pcir.client import Client

    with Client(url, api_key=os.environ.get("PCIR_API_KEY"), ca_file=ca_file) as client:
        served = client.rollback(force=force)
    echo(f"Now serving revision {served['revision']}, calibrated for {', '.join(served['sites'])}.")
