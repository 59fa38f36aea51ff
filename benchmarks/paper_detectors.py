"""The paper's six detectors with their defaults, PCIR off and on: the table in docs/experiments.md.

    python benchmarks/paper_detectors.py DATA WORK [--detectors ...] [--data-sets ...]

DATA holds pcam/ and colon/, as in docs/results.md. The same command resumes. The table shows
those of these runs that WORK holds, and an empty --detectors runs none.
"""

import argparse
import logging
from itertools import product
from pathlib import Path

from pcir_training.experiments.folds import Source
from pcir_training.experiments.report import aligned
from pcir_training.experiments.results import Arm, RunResult, read_run
from pcir_training.experiments.trials import plan_trials
from pcir_training.options import resolve_options

LEFT_OUT = {"pcam": None, "colon": "torino"}  # With one of pcam's two left out, PCIR is zero.
TESTS = {"pcam": ["radboud", "utrecht"], "colon": ["torino"]}
# Table 3 of the paper: the mean AUROC at Camelyon17's two unseen hospitals, PCIR off and on.
PAPER = {
    "cfa": (0.601, 0.603),
    "mean-shift": (0.715, 0.739),
    "red-panda": (0.696, 0.761),
    "csi": (0.556, 0.618),
    "stfpm": (0.753, 0.771),
    "reverse-distillation": (0.709, 0.715),
}
DETECTORS = [*PAPER, "dense-knn"]


def run_missing(data: Path, out: Path, names: list[str], detectors: list[str]) -> None:
    """Run each detector's own defaults first, and then its arm without PCIR."""
    from pcir_training.experiments.runner import run_trials

    for arm, name, detector in product((1, 0), names, detectors):
        manifests = (str(data / name / f"{part}.csv") for part in ("train", "valid"))
        source = Source(*manifests, left_out=LEFT_OUT[name])
        given = {"detectors": [detector], "seeds": [0], "auroc_checks": 0}
        trial = plan_trials("by-site", source, "cpu", **given)[arm]
        run_trials([trial], out / name)


def cells(run: RunResult | None, tests: list[str]) -> list[str]:
    """Give each test's AUROC, marked unless it is clear of chance, and then the run's cost."""
    if run is None or run.failure:
        return ["failed" if run else "not run"] + [""] * len(tests)
    measured = (run.tests[test] for test in tests)
    aurocs = [f"{test.auroc:.2f}{'†' * (test.interval[0] <= 0.5)}" for test in measured]
    return [*aurocs, f"{run.steps}, {run.cpu_seconds / 60:.0f}"]


def table(out: Path) -> str:
    """Render the finished runs."""
    runs = {
        (name, run.detector, run.arm): run
        for name in TESTS
        for run in map(read_run, out.glob(f"{name}/runs/*/*/result.json"))
        if run.seed == 0
    }
    headings = (heading for tests in TESTS.values() for heading in [*tests, "steps, min"])
    rows = [["Detector", "PCIR", *headings, "Paper"]]
    for detector, on in product(DETECTORS, (False, True)):
        arm = Arm(weight=on * float(resolve_options({"detector": detector}).pcir_weight))
        found = (cells(runs.get((name, detector, arm)), tests) for name, tests in TESTS.items())
        paper = f"{PAPER[detector][on]:.2f}" if detector in PAPER else ""
        rows.append([detector, "on" if on else "off", *(c for own in found for c in own), paper])
    colour = {site: f"{t.trivial:.2f}" for run in runs.values() for site, t in run.tests.items()}
    rows.append(["colour", *(colour.get(heading, "") for heading in rows[0][1:])])
    return aligned(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--detectors", nargs="*", choices=DETECTORS, default=DETECTORS)
    parser.add_argument("--data-sets", nargs="+", choices=TESTS, default=list(TESTS))
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pcir_training").setLevel(logging.INFO)
    run_missing(arguments.data, arguments.out, arguments.data_sets, arguments.detectors)
    print(table(arguments.out))
