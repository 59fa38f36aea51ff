from enum import StrEnum
from typing import Annotated

import typer

from pcir_cli.arguments import Bundle, Layout, OutBundle, Split


class Target(StrEnum):
    INT8 = "int8"
    TENSORRT = "tensorrt"


def export(
    bundle: Bundle,
    to: Annotated[
        Target, typer.Option(help="int8 for any CPU, or tensorrt for this machine's GPU.")
    ],
    out: OutBundle,
    data: Annotated[
        str | None,
        typer.Option(
            "--data",
            metavar="DATA",
            help="Patches of each site, such as the training data. int8 needs them.",
        ),
    ] = None,
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Make a faster bundle, which is written only if it agrees with the FP32 one."""
    from pcir.bundle import open_bundle
    from pcir.data import open_data, select_split
    from pcir.errors import InputError, require

    opened, dataset = open_bundle(bundle), None
    if data is not None:
        dataset = select_split(open_data(data, layout=layout), split, default="train")
    if to is Target.TENSORRT:
        for module in ("torch_tensorrt", "timm"):
            require(module, extra="tensorrt", purpose="Building a TensorRT engine")
        from pcir_training.export.tensorrt import export_tensorrt

        export_tensorrt(opened, dataset, out)
    elif dataset is None:
        raise InputError("--to int8 needs --data DATA: normal patches, such as the training data.")
    else:
        from pcir.precision.int8 import export_int8

        export_int8(opened, dataset, out)
    typer.echo(f"Wrote {out}", err=True)
