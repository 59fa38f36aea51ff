import json

from pcir_cli.arguments import AsJson, Bundle
from pcir_cli.tables import echo


def inspect(bundle: Bundle, as_json: AsJson = False) -> None:
    """Check a bundle and print its model card.

    \b
    Example:
      pcir inspect model --json
    """
    import pcir

    info = pcir.inspect(bundle)
    echo(json.dumps(info.details, indent=2) if as_json else str(info))
