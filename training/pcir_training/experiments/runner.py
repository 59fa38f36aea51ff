"""Trains each trial to a bundle, measures it as it would be served, and keeps the result."""

import hashlib
import logging
import math
import time
from pathlib import Path

import numpy as np
import torch

from pcir.bundle import GRAPH, Bundle
from pcir.data import Dataset, Row, balanced_order, read_row
from pcir.errors import InputError, PcirError
from pcir.evaluation.evaluate import summarise
from pcir.evaluation.outcomes import score_rows
from pcir.imaging.patches import Patch
from pcir.precision.parity import pixels_of
from pcir.progress import track
from pcir.runtimes import open_runtime
from pcir.scorer import Scorer
from pcir.storage import write_file
from pcir_training.experiments.folds import Environment
from pcir_training.experiments.pretraining import pretrain
from pcir_training.experiments.results import Measured, Point, RunResult, read_run
from pcir_training.experiments.trials import Trial
from pcir_training.export.restore import restore_detector
from pcir_training.export.torch_runtime import runtime_on
from pcir_training.nn.backbones import Backbone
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
    found = [_finished(trial, out) for trial in trials]  # Any conflict shows before any work.
    if retry_failed:
        found = [None if run and run.failure else run for run in found]
    # One detector's objection to the options must not wait until the others have run for hours.
    due = [trial.options for trial, run in zip(trials, found, strict=True) if run is None]
    for options in {options.detector: options for options in due}.values():
        check_buildable(options)
    out.mkdir(parents=True, exist_ok=True)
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
    for name in trial.settings | run.settings:
        before, now = (s.get(name, "the default") for s in (run.settings, trial.settings))
        if before != now and name == "pcir":
            log.warning("%s was made by pcir %s, and is kept as it is.", path.parent, before)
        elif before != now:
            raise InputError(
                f"{path} is of other settings: its {name.replace('_', '-')} is {before}, and now "
                f"{now}. Repeat those settings, or choose another --out."
            )
    return run


def _attempt(trial: Trial, out: Path) -> RunResult:
    started, cpu_started = time.monotonic(), time.process_time()
    tests, sample, steps, failure = {}, [], None, None
    try:
        options, rows = trial.options, trial.training_rows()
        if trial.arm.encoder:
            options = options.model_copy(update={"weights": _encoder(trial, out)})
        data = Dataset(f"{len(rows):,} training rows", lambda: iter(rows))
        path = out / trial.folder / "bundle"
        bundle = train_bundle(data, path, options, shuffle_sites=trial.arm.shuffled)
        fitted = sum(site.fitted for site in bundle.metadata.data.sites.values())
        steps = math.prod(run_length(fitted, options))
        scorer = _scorer_on(choose_device(options.device), bundle, rows)
        sample = _sample(scorer, trial.fold.tests)
        tests = {test.name: _measure(scorer, test) for test in trial.fold.tests}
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
        sample=[] if failure else sample,
    )


def _scorer_on(device: torch.device, bundle: Bundle, rows: list[Row]) -> Scorer:
    if device.type == "cpu":
        return Scorer(bundle, open_runtime(bundle, "cpu"))
    tissue = torch.tensor(pixels_of(rows[:16], bundle.metadata.input_size))
    return Scorer(bundle, runtime_on(device, restore_detector(bundle), bundle.read(GRAPH), tissue))


def _encoder(trial: Trial, out: Path) -> Path:
    """The weights of the trial's encoder, made once for all detectors that can share them."""
    options, method, steps = trial.options, trial.arm.encoder, trial.settings["pretraining_steps"]
    assert method
    assert options.input_size
    facts = (options.input_size, steps, *map(trial.settings.get, ("weights", "training data")))
    key = hashlib.sha256(repr((options.backbone, facts)).encode()).hexdigest()[:12]
    path = out / "encoders" / f"{method}-seed-{options.seed}-{key}.safetensors"
    if not path.exists():
        log.info("Pretraining %s with %s.", options.backbone, method.upper())
        backbone = Backbone(options.backbone, options.input_size, options.weights)
        device, content = choose_device(options.device), trial.fold.content
        pretrain(method, content, backbone, path, steps=steps, seed=options.seed, device=device)
    return path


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
    model, facts, embeddings = scorer.bundle.metadata, [], []
    for shifts in sorted({0, max(test.shifts for test in tests)}):
        normal = (r for test in tests if test.shifts == shifts for r in test.rows if not r.label)
        for row in balanced_order(normal)[:SAMPLED]:
            patch = read_row(row, model.input_size, mpp=model.mpp, patch_size=model.patch_size)
            if isinstance(patch, Patch):
                facts.append((row.site, shifts > 0))
                embeddings.append(scorer.runtime.run(patch.pixels[None]).embedding[0])
    if not embeddings:
        return []
    left, singular, _ = np.linalg.svd(embeddings - np.mean(embeddings, axis=0), full_matrices=False)
    positions = (left * singular / (singular[0] or 1))[:, :COMPONENTS].astype(float).round(5)
    return [
        Point(site=site, shifted=shifted, position=position)
        for (site, shifted), position in zip(facts, positions.tolist(), strict=True)
    ]
