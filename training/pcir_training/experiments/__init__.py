"""The paper's experiments: detectors with and without PCIR, under a shift."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pcir.data import Declared
from pcir.errors import require
from pcir_training.experiments.results import RunResult


def experiment(
    name: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    validation: str | os.PathLike[str] | None = None,
    leave_out: str | None = None,
    budget: str = "small",
    detectors: Sequence[str] | None = None,
    pcir_weights: Sequence[float] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    control: bool = False,
    retry_failed: bool = False,
    force: bool = False,
    **options: Any,
) -> list[RunResult]:
    """Compare detectors with and without PCIR, write a table and plots to `out`, and list the runs.

    The arguments are those of `pcir experiment`. `options` are `max_tested`, `pretraining_steps`,
    `canvas` and those of `train`, for every run. A run that diverges has a `failure`.
    """
    for module in ("torch", "lightning", "matplotlib"):
        require(module, extra="train", purpose="An experiment")

    from pcir_training.experiments.folds import Source
    from pcir_training.experiments.trials import plan_trials

    reading = ("layout", "columns", "encoding", "normal")
    declared = Declared(**{option: options.pop(option, None) for option in reading})
    tested = os.fspath(validation) if validation else None
    source = Source(os.fspath(data), tested, declared, leave_out, force)
    options = {option: value for option, value in options.items() if value is not None}
    # Mistakes are reported before torch spends seconds on loading.
    trials = plan_trials(name, source, budget, detectors, pcir_weights, seeds, control, **options)

    from pcir_training.experiments.report import write_report
    from pcir_training.experiments.runner import run_trials

    runs = run_trials(trials, Path(out), retry_failed=retry_failed)
    write_report(name, budget, runs, Path(out))
    return runs
