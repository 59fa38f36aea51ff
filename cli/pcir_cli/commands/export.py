from typing import Annotated, Any, Literal

import typer

from pcir_cli.arguments import Bundle, Force, OutBundle, reads_data
from pcir_cli.tables import echo


@reads_data
def export(
    bundle: Bundle,
    to: Annotated[
        Literal["int8", "tensorrt"],
        typer.Option(help="int8 for any CPU, or tensorrt for this machine's GPU."),
    ],
    out: OutBundle,
    data: Annotated[
        str | None,
        typer.Option(help="DATA of each site, such as the training data. int8 needs it."),
    ] = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Make a faster bundle, in INT8 or for TensorRT.

    It is written only if it agrees with the FP32 one.

    \b
    Example:
      pcir export model --to int8 --data train.csv --out model-int8
    """
    import pcir

    if to == "tensorrt":
        from pcir_training import export_tensorrt

        export_tensorrt(bundle, data, out, force=force, **options)
    elif data is None:
        raise pcir.InputError(
            "--to int8 needs --data DATA: normal patches, such as the training data."
        )
    else:
        pcir.export(bundle, data, out, force=force, **options)
    echo(f"Wrote {out}", err=True)
