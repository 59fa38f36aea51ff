"""`pcir experiment`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from pcir_cli.arguments import Data, Layout
from pcir_cli.tables import echo

T = TypeVar("T")

_NAMES = (
    "camelyon17-two, camelyon17-three, waterbirds, mnist, fashion-mnist, either of those two with "
    "-weights or -encoders, leave-one-site-out, or stain-shift."
)
_Count = Annotated[int | None, Option(metavar="N", min=1, help="Default: the budget's.")]


def experiment(
    name: Annotated[str, Argument(metavar="NAME", help=_NAMES)],
    data: Data,
    out: Annotated[
        Path, Option(metavar="FOLDER", help="For bundles, table and plots. Reuse it to resume.")
    ],
    validation: Annotated[
        str | None, Option(metavar="DATA", help="Patches to test on, if not DATA's own splits.")
    ] = None,
    budget: Annotated[
        str,
        Option(help="small (a smoke test), cpu (each detector's defaults) or paper (for a GPU)."),
    ] = "small",
    detectors: Annotated[str | None, Option(metavar="A,B", help="Default: all.")] = None,
    pcir_weights: Annotated[
        str | None, Option(metavar="A,B", help="Beside the baseline. Default: the paper's.")
    ] = None,
    seeds: Annotated[str, Option(metavar="A,B", help="Each arm is run with each.")] = "0,1,2",
    control: Annotated[
        bool, Option("--control", help="Also run each weight with the sites shuffled.")
    ] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Repeat the runs that failed before.")
    ] = False,
    max_tested: Annotated[
        int | None, Option(metavar="N", min=1, help="At most N of each label in each test set.")
    ] = None,
    max_patches: _Count = None,
    epochs: _Count = None,
    input_size: _Count = None,
    pretraining_steps: _Count = None,
    backbone: Annotated[str | None, Option(help="A timm model. Default: the budget's.")] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="The backbone's weights, instead of a download.")
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    layout: Layout = None,
) -> None:
    """Compare detectors with and without PCIR, under a shift.

    Writes a table and plots. If it is killed, the same command resumes it.

    \b
    Example:
      pcir experiment leave-one-site-out patches.csv --out runs --budget cpu
    """
    import pcir_training
    from pcir.errors import PcirError

    runs = pcir_training.experiment(
        name,
        data,
        out,
        validation=validation,
        layout=layout,
        budget=budget,
        detectors=_listed(detectors, str, "--detectors"),
        pcir_weights=_listed(pcir_weights, float, "--pcir-weights"),
        seeds=_listed(seeds, int, "--seeds"),
        control=control,
        retry_failed=retry_failed,
        max_tested=max_tested,
        pretraining_steps=pretraining_steps,
        max_patches=max_patches,
        epochs=epochs,
        input_size=input_size,
        backbone=backbone,
        weights=weights,
        device=device,
    )
    echo((out / "table.md").read_text(encoding="utf-8").rstrip())
    if all(run.failure for run in runs):
        raise PcirError("Every run failed. Fix the cause, then add --retry-failed.")
    echo(f"Wrote {out / 'table.md'}, with the plots and bundles beside it.", err=True)


def _listed(text: str | None, parse: Callable[[str], T], option: str) -> list[T]:
    from pcir.errors import InputError

    try:
        return [parse(item.strip()) for item in text.split(",")] if text is not None else []
    except ValueError:
        kind = "whole numbers" if parse is int else "numbers"
        raise InputError(f'{option} is "{text}". Give {kind} with commas between.') from None
