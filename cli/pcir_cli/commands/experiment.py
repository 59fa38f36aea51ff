"""`pcir experiment`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from pcir_cli.arguments import Columns, Data, Encoding, Force, Layout, Normal
from pcir_cli.tables import echo

_NAMES = (
    "by-site, leave-one-site-out, stain-shift, camelyon17-two, camelyon17-three, waterbirds, "
    "mnist, fashion-mnist, or either of those two with -weights or -encoders."
)
_BUDGET = "Overriding the budget"
_Count = Annotated[int | None, Option(metavar="N", min=1, rich_help_panel=_BUDGET)]
_Text = Annotated[str | None, Option(help="As for `pcir train`.", rich_help_panel=_BUDGET)]


def experiment(
    name: Annotated[str, Argument(metavar="NAME", help=_NAMES)],
    data: Data,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the bundles, table and plots.")],
    validation: Annotated[
        str | None, Option(metavar="DATA", help="Patches to test on, if not DATA's own splits.")
    ] = None,
    leave_out: Annotated[
        str | None, Option(metavar="SITE", help="For by-site: a site to test but not train on.")
    ] = None,
    budget: Annotated[
        str, Option(help="small (a smoke test), cpu (the detectors' defaults) or paper (GPU).")
    ] = "small",
    detectors: Annotated[str | None, Option(metavar="A,B", help="Default: all.")] = None,
    pcir_weights: Annotated[
        str | None, Option(metavar="A,B", help="Beside weight 0. Default: each detector's own.")
    ] = None,
    seeds: Annotated[str, Option(metavar="A,B", help="Each arm is run with each.")] = "0,1,2",
    control: Annotated[
        bool, Option("--control", help="Also run each weight with the sites shuffled.")
    ] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Repeat failed runs.")] = False,
    force: Force = False,
    max_tested: _Count = None,
    max_patches: _Count = None,
    epochs: _Count = None,
    input_size: _Count = None,
    pretraining_steps: _Count = None,
    backbone: _Text = None,
    weights: _Text = None,
    device: _Text = None,
    layout: Layout = None,
    columns: Columns = None,
    encoding: Encoding = None,
    normal: Normal = None,
) -> None:
    """Compare detectors with and without PCIR, under a shift.

    Writes a table and plots. If it is killed, the same command resumes it.

    \b
    Example:
      pcir experiment leave-one-site-out patches.csv --out runs --budget cpu
    """
    given = dict(locals())  # The Python call has the same arguments.
    for option, parse in (("detectors", str), ("pcir_weights", float), ("seeds", int)):
        given[option] = _listed(given[option], parse, option)

    from pcir.errors import PcirError
    from pcir_training.experiments import experiment

    runs = experiment(**given)
    echo((out / "table.md").read_text(encoding="utf-8").rstrip())
    if all(run.failure for run in runs):
        raise PcirError("Every run failed. Fix the cause, then add --retry-failed.")
    echo(f"Wrote {out / 'table.md'}, with the plots and bundles beside it.", err=True)


def _listed(text: str | None, parse: Callable[[str], Any], option: str) -> list[Any]:
    try:
        return [parse(item.strip()) for item in text.split(",")] if text is not None else []
    except ValueError:
        hint = f"--{option.replace('_', '-')}"
        raise BadParameter("Give numbers with commas between.", param_hint=hint) from None
