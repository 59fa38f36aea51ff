"""The table and the plots of an experiment, written beside its runs."""

from pathlib import Path

from pcir.storage import write_file
from pcir_training.experiments.comparison import compare
from pcir_training.experiments.plots import write_plots
from pcir_training.experiments.results import RunResult
from pcir_training.experiments.table import as_markdown
from pcir_training.experiments.trials import Request, slug


def write_report(request: Request, runs: list[RunResult], out: Path) -> str:
    """Write the table and plots of these runs alone, and return the table."""
    table = as_markdown(request, runs)
    write_file(out / "table.md", table.encode())
    for comparison in compare(runs):
        write_plots(comparison, out / "plots" / slug(comparison.fold))
    return table
