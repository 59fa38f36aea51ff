"""AUROC and false-positive rates at labs that were left out of training.

    python benchmarks/detection.py DATA WORK [--models ...] [--labs ...] [--known ...] [--seeds ...]

DATA holds pcam/, colon/ and idc/, each with train.csv and valid.csv. Every figure goes through the
product: train, evaluate on the exported graph, calibrate, and evaluate again. Finished runs are
kept in WORK, so the command resumes, and the tables show all that WORK holds.
"""

import argparse
import json
import tempfile
import time
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd

import pcir
import pcir_training
from pcir.data import open_data
from pcir.sites.fit import measure, with_site
from pcir.storage import write_file

# idc records no lab, so it is tested on other patients.
LABS = {
    "radboud": "pcam",
    "utrecht": "pcam",
    "torino": "colon",
    "tampa": "colon",
    "warwick": "colon",
    "idc": "idc",
}
MODELS = {
    "dense-knn": {},
    "region-knn": {"detector": "region-knn"},
    "fast": {"preset": "fast"},
    "dinov2-small": {"backbone": "facebook/dinov2-small"},
}
CALIBRATION_PATCHES = 400


def read_manifest(file):
    """Return a manifest's rows, with paths that hold in any folder."""
    rows = pd.read_csv(file, dtype={"slide": str}).rename(columns={"environment": "site"})
    return rows.assign(path=f"{file.parent.resolve()}/" + rows.path)


def split_rows(data, lab):
    """Return the rows to train on, the lab's rows to calibrate on, and its rows to test on."""
    train, valid = (read_manifest(data / LABS[lab] / f"{n}.csv") for n in ("train", "valid"))
    if lab == "idc":
        return train, None, valid
    others, own, tested = (
        train[train.site != lab],
        train[train.site == lab],
        valid[valid.site == lab],
    )
    # Warwick has only 152 rows in valid.csv.
    return (others, None, pd.concat([own, tested])) if lab == "warwick" else (others, own, tested)


def calibrated_rate(bundle, lab, spare, tested, seed):
    """Return the share of the tested normal patches that are flagged after `pcir calibrate`."""
    normals = tested[tested.label == 0]
    if spare is None:
        return rate_over_patient_splits(pcir.load(bundle), lab, normals)
    rng = np.random.default_rng(seed)
    drawn = spare[spare.label == 0].sample(CALIBRATION_PATCHES, random_state=rng)
    with tempfile.TemporaryDirectory() as folder:
        calibrated = pcir.calibrate(bundle, drawn, Path(folder, "bundle"), site=lab)
        results = pcir.load(calibrated).score(normals, site=lab)
    return np.mean([result.is_anomaly for result in results if result.status == "ok"])


def rate_over_patient_splits(scorer, lab, normals):
    """Calibrate on each possible half of the patients, and count on the other half.

    A few random splits of eight patients are too noisy. The patches are scored once, and each
    split makes the calls that `pcir calibrate` makes.
    """
    calibration = scorer.bundle.calibration
    patches = measure(scorer.runtime, open_data(normals), scorer.runtime.side).distinct()
    patients, flags = np.unique(patches.slides), []
    for half in combinations(patients, len(patients) // 2):
        chosen = np.isin(patches.slides, half)
        own = with_site(calibration, lab, patches[chosen]).of(lab)
        flags.extend(patches.scores[~chosen] > own.threshold(scorer.false_alarm_rate))
    return np.mean(flags)


def run(data, bundle, model, lab, known, seed):
    """Train one model without the lab, and return its figures there."""
    train, spare, tested = split_rows(data, lab)
    options = {"max_patches": 2000, "known_anomalies": known, "seed": seed, **MODELS[model]}
    start = time.process_time()
    pcir_training.train(train, bundle, **options)
    seconds = time.process_time() - start
    scorer = pcir.load(bundle)
    found = pcir.evaluate(scorer, tested).overall
    figures = {
        "auroc": found.auroc,
        "baseline": found.baseline,
        "baseline_auroc": found.baseline_auroc,
        "false_positive_rate": found.false_alarm_rate,
        "sensitivity": found.sensitivity,
        "passed_check": scorer.bundle.metadata.check.verdict == "beats_baseline",
        "training_cpu_seconds": seconds,
    }
    if lab != "idc":
        figures["calibrated_rate"] = calibrated_rate(bundle, lab, spare, tested, seed)
    return figures


def print_table(title, table):
    print(f"\n{title}\n\n| | " + " | ".join(table.columns) + " |")
    print("|---" * (len(table.columns) + 1) + "|")
    for name, cells in table.iterrows():
        print(f"| {name} | " + " | ".join(cells) + " |")


def print_tables(work):
    """Print the means over seeds of every run in `work`."""
    runs = pd.DataFrame(json.loads(file.read_text()) for file in sorted(work.glob("*.json")))
    runs = runs.sort_values(["known", "model"])
    runs["name"] = runs.model + runs.known.map(lambda n: f", {n} known anomalies" if n else "")

    def table(figure, form, statistic="mean"):
        means = runs.pivot_table(figure, "name", "lab", statistic, sort=False)
        means = means.reindex(columns=list(LABS))
        if figure == "auroc" and statistic == "mean":
            means["Five labs"] = means.drop(columns="idc").mean(axis=1, skipna=False)
        return means.map(lambda value: "–" if pd.isna(value) else format(value, form))

    aurocs = table("auroc", ".3f")
    baselines = runs.groupby("lab").first()
    aurocs.loc["Best colour statistic"] = baselines.baseline_auroc.map("{:.3f}".format)
    print_table("AUROC", aurocs.fillna("–"))
    print("\nBaselines:", "; ".join(f"{lab}, {name}" for lab, name in baselines.baseline.items()))
    print_table("Its standard deviation over seeds", table("auroc", ".3f", "std"))
    print_table("Normal patches flagged, for a promised 5%", table("false_positive_rate", ".1%"))
    if "calibrated_rate" in runs:
        print_table("The same after pcir calibrate", table("calibrated_rate", ".1%"))
    print_table("Anomalous patches flagged, before calibration", table("sensitivity", ".0%"))
    print_table("Models that passed their own check", table("passed_check", ".0%"))
    print_table("CPU seconds of training", table("training_cpu_seconds", ".0f"))
    print_table("Seeds", table("seed", ".0f", "count"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--labs", nargs="+", choices=LABS, default=list(LABS))
    parser.add_argument("--known", nargs="+", type=int, default=[0, 32])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for model, seed, known, lab in product(given.models, given.seeds, given.known, given.labs):
        name = f"{model}-{lab}-{known}-{seed}"
        if not (file := given.work / f"{name}.json").exists():
            case = {"model": model, "lab": lab, "known": known, "seed": seed}
            figures = run(given.data, given.work / name, **case)
            write_file(file, json.dumps(case | figures).encode())
            print(f"{name}: AUROC {figures['auroc']:.3f}", flush=True)
    print_tables(given.work)


if __name__ == "__main__":
    main()
