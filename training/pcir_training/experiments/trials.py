"""From a request to the runs that it needs, each with everything that decides its outcome."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pcir import __version__
from pcir.data import UNDECLARED, Row, balanced_order
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image
from pcir_training.detectors import DETECTORS
from pcir_training.experiments.catalogue import BUDGETS, EXPERIMENTS, named
from pcir_training.experiments.folds import Fold, Source
from pcir_training.experiments.results import BASELINE, Arm
from pcir_training.options import PRESETS, Options, resolve_options


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `pcir experiment` was asked. `options` override the budget's."""

    name: str
    source: Source
    budget: str = "small"
    detectors: Sequence[str] | None = None
    pcir_weights: Sequence[float] | None = None
    seeds: Sequence[int] = (0, 1, 2)
    control: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """A run that is yet to be made, or to be found finished."""

    fold: Fold
    arm: Arm
    options: Options
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        """Where the run's bundle and result go, within the experiment's folder."""
        name = f"{self.options.detector} {self.arm.name} seed {self.options.seed}"
        return Path("runs", slug(self.fold.name), slug(name))


def slug(name: str) -> str:
    """Make a file name. Two sites that differ only in punctuation still get two."""
    return quote(name.lower(), safe=" ").replace("_", "%5F").replace(" ", "_")


def plan_trials(request: Request) -> list[Trial]:
    """List the runs seed by seed, so that a stopped experiment has whole comparisons."""
    experiment = named(EXPERIMENTS, request.name, "experiment")
    spent = named(BUDGETS, request.budget, "budget") | dict(request.options)
    canvas, max_tested, steps = map(spent.pop, ("canvas", "max_tested", "pretraining_steps"))
    is_synthetic = experiment.presets != "camelyon17"
    if own := spent.keys() & {"detector", "pcir_weight", "preset", "seed"}:
        raise InputError(
            f"An experiment sets each run's {min(own)}. Give detectors, pcir_weights or seeds."
        )
    if is_synthetic and (request.source.validation or request.source.declared != UNDECLARED):
        raise InputError(f"{request.name} draws its own images, so it takes only their folder.")
    if request.source.left_out and request.name != "by-site":
        raise InputError("--leave-out is for the by-site experiment.")

    grid = []
    for seed, detector in product(
        *map(dict.fromkeys, (request.seeds, request.detectors or DETECTORS))
    ):
        # The paper's detectors see normal patches alone, so the others do too.
        given = {"known_anomalies": 0, "input_size": canvas if is_synthetic else None}
        if request.budget != "cpu":
            given |= PRESETS.get(f"{experiment.presets}-{detector}", {})
        given |= spent | {"detector": detector, "seed": seed}
        if (request.budget, detector) == ("small", "csi"):  # It sees eight views of each image.
            given["input_size"] = request.options.get("input_size", 32)
        usual = [float(resolve_options(given).pcir_weight)]
        weights = sorted(set(request.pcir_weights or experiment.weights or usual) - {0})
        arms = [BASELINE, *(Arm(weight=weight) for weight in weights)]
        arms += [Arm(weight=weight, shuffled=True) for weight in weights if request.control]
        # CSI trains from scratch, so no pretrained encoder would reach it.
        arms += [Arm(encoder=name) for name in experiment.encoders if detector != "csi"]
        grid += [(arm, resolve_options(given | {"pcir_weight": arm.weight})) for arm in arms]

    trials = []
    for whole in experiment.folds(request.source._replace(canvas=canvas)):
        fold = _with_capped_tests(whole, max_tested)
        shared = {
            "experiment": request.name,
            "pcir": __version__,
            "training data": _fingerprint(fold.train),
            "test data": _fingerprint([row for test in fold.tests for row in test.rows]),
        }
        for arm, options in grid:
            pretraining = {"pretraining_steps": steps} if arm.encoder else {}
            trials.append(Trial(fold, arm, options, shared | _decisive(options) | pretraining))
    return trials


def _with_capped_tests(fold: Fold, limit: int | None) -> Fold:
    def capped(rows: list[Row]) -> list[Row]:
        kinds = (
            balanced_order(row for row in rows if row.label is label) for label in (False, True)
        )
        return [row for kind in kinds for row in kind[:limit]]

    return replace(fold, tests=[replace(test, rows=capped(test.rows)) for test in fold.tests])


def _decisive(options: Options) -> dict[str, Any]:
    incidental = {"auroc_checks", "device", "precision"}
    settings = options.model_dump(mode="json", exclude=incidental, exclude_defaults=True)
    if not options.known_anomalies:
        settings.pop("known_anomalies", None)
    if digest := options.weights_digest():
        settings["weights"] = digest[:16]
    return settings


def _fingerprint(rows: list[Row]) -> str:
    """Hash every row's facts and a few rows' pixels, since two copies may share names."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr((row.path, row.site, row.label, row.slide, row.patient)).encode())
    for row in rows[:: len(rows) // 32 + 1]:
        try:
            digest.update(read_image(row.image).tobytes())
        except ImageError:
            digest.update(b"unreadable")
    return f"{len(rows)} rows, {digest.hexdigest()[:16]}"
