"""The default detector on real tissue: AUROC, false alarms, and what calibration mends.

    python benchmarks/detection.py DATA_FOLDER WORK_FOLDER

DATA_FOLDER holds pcam/ and idc/, each with train.csv and valid.csv. Bundles are kept in
WORK_FOLDER, and one that is there is not trained again.
"""

import sys
from pathlib import Path

import numpy as np

import pcir
from pcir.calibration.fit import measure, with_site
from pcir.data import Dataset, open_data
from pcir.data.sampling import balanced_order
from pcir.evaluation.evaluate import score_rows, summarise
from pcir_training.options import resolve_options
from pcir_training.pipeline import train_bundle

SEEDS = (0, 1, 2)
CASES = {  # Data set, the one site to train on, the one to test on, known anomalies.
    "pcam": ("pcam", None, None, 0),
    "idc-known": ("idc", None, None, 32),
    "pcam-known": ("pcam", None, None, 32),
    "pcam-from-utrecht": ("pcam", "utrecht", "radboud", 0),
    "pcam-from-radboud": ("pcam", "radboud", "utrecht", 0),
    "idc": ("idc", None, None, 0),
}


def rows_of(manifest, site):
    return [row for row in open_data(manifest) if site in (None, row.site)]


def trained(out, rows, **options):
    if not out.exists():
        dataset = Dataset(out.name, lambda: iter(rows))
        train_bundle(dataset, out, resolve_options({"max_patches": 2000, **options}))
    return pcir.load(out)


def calibrated_false_alarms(scorer, site, train_rows, outcomes):
    """The mean of 20 calibrations, each on 400 of 1,200 of the site's normal training patches."""
    pool = balanced_order(row for row in train_rows if not row.label)[:1200]
    normals = measure(scorer.runtime, pool, scorer.runtime.side)
    tested = [o.result.score for o in outcomes if not o.row.label and o.result.status == "ok"]
    rng, shares = np.random.default_rng(0), []
    for _ in range(20):
        draw = normals[rng.choice(len(normals), 400, replace=False)]
        profile = with_site(scorer.bundle.calibration, site, draw).of(site)
        shares.append(np.mean(np.array(tested) > profile.threshold(scorer.false_alarm_rate)))
    return np.mean(shares)


def run(data, work, name, seed):
    folder, source, target, known = CASES[name]
    train, valid = data / folder / "train.csv", data / folder / "valid.csv"
    out = work / f"{name}-{seed}"
    scorer = trained(out, rows_of(train, source), known_anomalies=known, seed=seed)
    outcomes = score_rows(scorer, rows_of(valid, target))
    evaluation = summarise(scorer, outcomes)
    figures = {"all sites, false alarms": evaluation.overall.false_alarm_rate}
    for site, own in evaluation.sites.items():
        figures[f"{site}, AUROC"] = own.auroc
        figures[f"{site}, baseline AUROC"] = own.baseline_auroc
        figures[f"{site}, false alarms"] = own.false_alarm_rate
        figures[f"{site}, sensitivity"] = own.sensitivity
    if target:
        shares = calibrated_false_alarms(scorer, target, rows_of(train, target), outcomes)
        figures[f"{target}, false alarms once calibrated"] = shares
    figures["passed its own check"] = scorer.bundle.metadata.check.verdict == "beats_baseline"
    return figures


def main(data, work):
    for name in CASES:
        runs = [run(Path(data), Path(work), name, seed) for seed in SEEDS]
        print(name)
        for figure in runs[0]:
            values = np.array([figures[figure] for figures in runs], float)
            print(f"  {figure:42}{values.mean():.3f} ± {values.std(ddof=1):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
