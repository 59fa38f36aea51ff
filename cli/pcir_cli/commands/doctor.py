import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pcir_cli.arguments import AsJson
from pcir_cli.tables import echo


def doctor(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="Try each runtime on this bundle.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show which runtimes and extras work here.

    Each that does not comes with its fix.

    \b
    Example:
      pcir doctor model
    """
    import pcir

    findings = pcir.check_installation(bundle)
    if as_json:
        echo(json.dumps([asdict(finding) for finding in findings], indent=2))
        return
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        echo(f"{finding.name:{width}}  {'yes' if finding.usable else 'no':3}  {finding.detail}")
