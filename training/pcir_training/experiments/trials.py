"""From a request to the runs that it needs, each with everything that decides its outcome."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from pcir import __version__
from pcir.data import UNDECLARED, Row, balanced_order
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image
from pcir_training.detectors import DETECTORS
from pcir_training.experiments import folds
from pcir_training.experiments.folds import Environment, Fold, Source
from pcir_training.experiments.results import Arm
from pcir_training.options import PRESETS, WEIGHT_GRID, Options, resolve_options

_GLYPHS = {"mnist": (4, 9), "fashion-mnist": (4, 6)}  # Normal and anomalous: coats and shirts.
EXPERIMENTS: dict[str, Callable[[Source], list[Fold]]] = {
    "camelyon17-two": partial(folds.camelyon17, centres=(0, 3)),
    "camelyon17-three": partial(folds.camelyon17, centres=(0, 3, 4)),
    "waterbirds": folds.waterbirds,
    **{
        name + arms: partial(folds.synthetic, normal=normal, anomalous=anomalous)
        for name, (normal, anomalous) in _GLYPHS.items()
        for arms in ("", "-weights", "-encoders")
    },
    "by-site": folds.by_site,
    "leave-one-site-out": folds.leave_one_site_out,
    "stain-shift": folds.stain_shift,
}
# What every arm may spend: options of training, the side of synthetic images (`canvas`), and how
# many patches of each label a test has. All but "cpu" start from the paper's presets.
BUDGETS: dict[str, dict[str, Any]] = {
    "paper": {"canvas": 256, "max_tested": None, "pretraining_steps": 5000},
    "cpu": {"canvas": 128, "max_tested": 500, "pretraining_steps": 500, "max_patches": 2000},
    "small": {"canvas": 64, "max_tested": 200, "pretraining_steps": 150, "max_patches": 640}
    | {"backbone": "resnet18", "input_size": 64, "batch_size": 32, "epochs": 3}
    | {"schedule": "constant", "auroc_checks": 0},
}


class Trial(NamedTuple):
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


def plan_trials(
    name: str,
    source: Source,
    budget: str = "small",
    detectors: Sequence[str] | None = None,
    pcir_weights: Sequence[float] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    control: bool = False,
    **overrides: Any,
) -> list[Trial]:
    """List the runs seed by seed, so that a stopped experiment has whole comparisons."""
    for kind, chosen, choices in (("experiment", name, EXPERIMENTS), ("budget", budget, BUDGETS)):
        if chosen not in choices:
            raise InputError(f'There is no {kind} "{chosen}". Choose from: {", ".join(choices)}.')
    if own := overrides.keys() & {"detector", "pcir_weight", "preset", "seed"}:
        raise InputError(f"An experiment sets each run's {min(own)}. Give it a list instead.")
    glyphs = next(filter(name.startswith, _GLYPHS), None)
    if glyphs and (source.validation or source.declared != UNDECLARED):
        raise InputError(f"{name} draws its own images, so it takes only their folder.")
    if source.left_out and name != "by-site":
        raise InputError("--leave-out is for the by-site experiment.")
    spent = BUDGETS[budget] | overrides
    canvas, max_tested, steps = map(spent.pop, ("canvas", "max_tested", "pretraining_steps"))

    grid = []
    for seed, detector in dict.fromkeys(product(seeds, detectors or DETECTORS)):
        # The paper's detectors see normal patches alone, so the others do too.
        given = {"known_anomalies": 0, "input_size": glyphs and canvas}
        if budget != "cpu":
            given |= PRESETS.get(f"{glyphs or 'camelyon17'}-{detector}", {})
        given |= spent | {"detector": detector, "seed": seed}
        if (budget, detector) == ("small", "csi"):  # It sees eight views of each image.
            given["input_size"] = overrides.get("input_size", 32)
        usual = WEIGHT_GRID if "-weights" in name else [float(resolve_options(given).pcir_weight)]
        weights = sorted(set(pcir_weights or usual) - {0})
        arms = [Arm(weight=weight) for weight in (0, *weights)]
        arms += [Arm(weight=weight, shuffled=True) for weight in weights if control]
        if "-encoders" in name and detector != "csi":  # CSI trains from scratch.
            arms += [Arm(encoder="irm"), Arm(encoder="lisa")]
        grid += [(arm, resolve_options(given | {"pcir_weight": arm.weight})) for arm in arms]

    trials = []
    for whole in EXPERIMENTS[name](source._replace(canvas=canvas)):
        fold = whole._replace(tests=[_capped(test, max_tested) for test in whole.tests])
        shared = {
            "experiment": name,
            "pcir": __version__,
            "training data": _fingerprint(fold.train),
            "test data": _fingerprint([row for test in fold.tests for row in test.rows]),
        }
        for arm, options in grid:
            pretraining = {"pretraining_steps": steps} if arm.encoder else {}
            trials.append(Trial(fold, arm, options, shared | _decisive(options) | pretraining))
    return trials


def _capped(test: Environment, limit: int | None) -> Environment:
    kinds = (balanced_order(r for r in test.rows if r.label is label) for label in (False, True))
    return test._replace(rows=[row for kind in kinds for row in kind[:limit]])


def _decisive(options: Options) -> dict[str, Any]:
    incidental = {"auroc_checks", "device", "precision"}
    incidental |= set() if options.known_anomalies else {"known_anomalies"}
    settings = options.model_dump(mode="json", exclude=incidental, exclude_defaults=True)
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
