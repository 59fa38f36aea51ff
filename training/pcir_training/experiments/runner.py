"""Trains each trial to a bundle, measures it as it would be served, and keeps the result."""

import logging
import math
import time
from pathlib import Path

import numpy as np
import torch

from pcir.bundle import GRAPH, Bundle
from pcir.data import Dataset, Row, balanced_order
from pcir.errors import InputError, PcirError
from pcir.evaluation.evaluate import summarise
from pcir.evaluation.outcomes import score_rows
from pcir.precision.parity import pixels_of
from pcir.progress import track
from pcir.runtimes import open_runtime
from pcir.scorer import Scorer
from pcir.sites.fit import Measurements, measure
from pcir.storage import changed_inputs, write_file
from pcir_training.experiments.folds import Environment
from pcir_training.experiments.pretraining import pretrained_encoder
from pcir_training.experiments.results import Measured, Point, RunResult, read_run
from pcir_training.experiments.trials import Trial
from pcir_training.export.restore import restore_detector
from pcir_training.export.torch_runtime import runtime_on
from pcir_training.pipeline import train_bundle
from pcir_training.trainer.devices import choose_device
from pcir_training.trainer.fit import check_buildable
from pcir_training.trainer.loop import run_length

log = logging.getLogger(__name__)

RESULT = "result.json"
SAMPLED = 100  # Normal patches in distribution, and as many out of it, for t-SNE.
COMPONENTS = 16


def run_trials(trials: list[Trial], out: Path, *, retry_failed: bool = False) -> list[RunResult]:
    """Run each trial, or take its result from `out` if it was finished before."""
    stored = [_finished(trial, out) for trial in trials]  # Any conflict shows before any work.
    found = [None if retry_failed and run and run.failure else run for run in stored]
    # One detector's objection to the options must not wait until the others have run for hours.
    due = [trial.options for trial, run in zip(trials, found, strict=True) if run is None]
    for options in {options.detector: options for options in due}.values():
        check_buildable(options)
    runs = []
    for number, (trial, run) in enumerate(zip(trials, found, strict=True), 1):
        if run is None:
            log.info("Run %d of %d: %s", number, len(trials), out / trial.folder)
            run = _attempt(trial, out)
            write_file(out / trial.folder / RESULT, run.model_dump_json().encode())
        runs.append(run)
    return runs


def _finished(trial: Trial, out: Path) -> RunResult | None:
    path = out / trial.folder / RESULT
    if not path.exists():
        return None
    run = read_run(path)
    # Settings leave out what is at its default, so either side may lack one.
    for name in changed_inputs(run.settings, dict.fromkeys(run.settings) | trial.settings):
        before, now = (s.get(name, "the default") for s in (run.settings, trial.settings))
        if name != "pcir":
            raise InputError(
                f"{path} is of other settings: its {name.replace('_', '-')} is {before}, and now "
                f"{now}. Repeat those settings, or choose another --out."
            )
    return run


def _attempt(trial: Trial, out: Path) -> RunResult:
    started, cpu_started = time.monotonic(), time.process_time()
    tests, sample, steps, failure = {}, [], None, None
    try:
        options, rows = trial.options, trial.fold.train
        if trial.arm.encoder:
            options = options.model_copy(update={"weights": pretrained_encoder(trial, out)})
        data = Dataset(f"{len(rows):,} training rows", lambda: iter(rows))
        path = out / trial.folder / "bundle"
        bundle = train_bundle(data, path, options, shuffle_sites=trial.arm.shuffled)
        fitted = sum(site.fitted for site in bundle.metadata.data.sites.values())
        steps = math.prod(run_length(fitted, options))
        scorer = _scorer_on(choose_device(options.device), bundle, rows)
        tests = {test.name: _measure(scorer, test) for test in trial.fold.tests}
        sample = _sample(scorer, trial.fold.tests)
    except InputError:
        raise  # It would end every other run too, and the user can fix it.
    except (PcirError, RuntimeError, np.linalg.LinAlgError) as error:  # Torch raises the second.
        failure = str(error).strip().partition("\n")[0] or type(error).__name__
        log.warning("This run failed, and the others go on: %s", failure)
    return RunResult(
        fold=trial.fold.name,
        detector=trial.options.detector,
        arm=trial.arm,
        seed=trial.options.seed,
        settings=trial.settings,
        seconds=round(time.monotonic() - started, 1),
        cpu_seconds=round(time.process_time() - cpu_started, 1),
        steps=steps,
        failure=failure,
        tests=tests,
        sample=sample,
    )


def _scorer_on(device: torch.device, bundle: Bundle, rows: list[Row]) -> Scorer:
    if device.type == "cpu":
        return Scorer(bundle, open_runtime(bundle, "cpu"))
    tissue = torch.tensor(pixels_of(rows[:16], bundle.metadata.input_size))
    return Scorer(bundle, runtime_on(device, restore_detector(bundle), bundle.read(GRAPH), tissue))


def _measure(scorer: Scorer, test: Environment) -> Measured:
    figures = summarise(scorer, score_rows(scorer, track(test.rows, test.name))).overall
    if figures.auroc is None or figures.auroc_interval is None or figures.baseline_auroc is None:
        raise PcirError(
            f'"{test.name}" has no AUROC: {figures.normal} normal and {figures.anomalous} '
            f"anomalous patches were scored, and {figures.rejected} rejected."
        )
    return Measured(
        shifts=test.shifts,
        normal=figures.normal,
        anomalous=figures.anomalous,
        auroc=figures.auroc,
        interval=figures.auroc_interval,
        trivial=figures.baseline_auroc,
    )


def _sample(scorer: Scorer, tests: list[Environment]) -> list[Point]:
    def normals(shifts: int) -> Measurements:
        rows = (r for test in tests if test.shifts == shifts for r in test.rows if not r.label)
        return measure(scorer.runtime, balanced_order(rows)[:SAMPLED], scorer.runtime.side)

    seen, most = normals(0), max(test.shifts for test in tests)
    both = seen + normals(most) if most else seen
    left, singular, _ = np.linalg.svd(both.embeddings - both.embeddings.mean(axis=0), False)
    positions = (left * singular / (singular[0] or 1))[:, :COMPONENTS].astype(float).round(5)
    return [
        Point(site=site, shifted=index >= len(seen), position=positions[index].tolist())
        for index, site in enumerate(both.sites.tolist())
    ]
