"""AUROC by organ of the default detector, beside PatchCore, a linear probe and the colour baseline.

    python benchmarks/detection.py DATA WORK [--rows ...] [--labs ...] [--seeds ...]

DATA holds pcam/, colon/, ebhi/, idc/, prostate/ and oral/, each with train.csv and valid.csv. A
lab is left out of training where its organ has several. Each run's figures are written to WORK as
it ends, so the command resumes. The tables show all that WORK holds, and an empty --rows runs none.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import pandas as pd
from peer import detectors as peers
from sklearn.metrics import roc_auc_score

import pcir
import pcir_training
from pcir.storage import write_file

ORGANS = {
    "Lymph node": ("radboud", "utrecht"),
    "Colon": ("torino", "tampa", "warwick", "shenyang"),
    "Breast": ("idc",),
    "Prostate": ("karolinska",),
    "Oral": ("guwahati",),
}
LABS = {lab: organ for organ, labs in ORGANS.items() for lab in labs}
FOLDERS = ("pcam", "colon", "ebhi", "idc", "prostate", "oral")
NORMALS, TILES = 2000, 36

# The options of `pcir train`, and how many of a diagnosed slide's tiles are tumour.
MODELS = {
    "labels": ({}, None),
    "fast": ({"preset": "fast"}, None),
    "diagnoses-6": ({}, 6),
    "diagnoses-2": ({}, 2),
    "normals": ({"known_anomalies": 0}, None),
}
PEERS = {"probe": peers.linear_probe, "patchcore": peers.patchcore, "colour": peers.colour}
KINDS = ("adenocarcinoma", "high_grade_neoplasia", "low_grade_neoplasia")


def read_manifest(file):
    """Return a manifest's rows, with paths that hold in any folder."""
    rows = pd.read_csv(file, dtype={"slide": str}).rename(columns={"environment": "site"})
    rows = rows.assign(path=f"{file.parent.resolve()}/" + rows.path)
    return rows if "site" in rows else rows.assign(site=file.parent.name)


def split_rows(data, lab):
    """Return the rows to train on, the lab's own rows of train.csv, and its rows to test on."""
    train, valid = (
        pd.concat([read_manifest(data / folder / name) for folder in FOLDERS], ignore_index=True)
        for name in ("train.csv", "valid.csv")
    )
    others = [other for other in ORGANS[LABS[lab]] if other != lab] or [lab]
    return train[train.site.isin(others)], train[train.site == lab], valid[valid.site == lab]


def as_diagnosed_slides(rows, tumour_tiles, seed):
    """Deal each site's patches into normal and tumour slides, and keep only their diagnoses."""
    slides, pair = [], 2 * TILES - tumour_tiles
    for _, own in rows.sample(frac=1, random_state=seed).groupby("site"):
        normal, tumour = own[own.label == 0], own[own.label == 1]
        count = min(len(normal) // pair, len(tumour) // tumour_tiles, 28 // rows.site.nunique())
        for n in range(count):
            plain = normal[n * pair : (n + 1) * pair]
            lesion = tumour[n * tumour_tiles : (n + 1) * tumour_tiles]
            slides.append(plain[:TILES].assign(slide_label=0))
            slides.append(pd.concat([plain[TILES:], lesion]).assign(slide_label=1))
    dealt = pd.concat(slide.assign(slide=f"slide-{n}") for n, slide in enumerate(slides))
    return dealt[["path", "site", "slide", "slide_label"]]


def train_model(rows, bundle, seed, **options):
    rows = rows.drop(columns="kind", errors="ignore")
    return pcir_training.train(rows, bundle, max_patches=NORMALS, seed=seed, force=True, **options)


def run(data, bundle, row, lab, seed):
    """Train one model without the lab's test rows, and return its figures on them."""
    train, _, tested = split_rows(data, lab)
    if row in PEERS:
        drawn = train.sample(frac=1, random_state=seed).groupby("label").head(NORMALS)
        return {"auroc": roc_auc_score(tested.label, PEERS[row](drawn, tested))}
    options, tumour_tiles = MODELS[row]
    if tumour_tiles:
        train = as_diagnosed_slides(train, tumour_tiles, seed)
    start = time.process_time()
    trained = train_model(train, bundle, seed, **options)
    seconds = time.process_time() - start
    found = pcir.evaluate(trained, tested[["path", "site", "label"]]).overall
    return {
        "auroc": found.auroc,
        "false_positive_rate": found.false_alarm_rate,
        "sensitivity": found.sensitivity,
        "terms": trained.metadata.terms,
        "training_cpu_seconds": seconds,
    }


def run_kinds(data, bundle, row, lab, seed):
    """Return the AUROC on each kind of ebhi's lesions, with that kind left out of the labels."""
    _, own, tested = split_rows(data, lab)
    figures = {"without labels": {}, "with the other kinds' labels": {}}
    plain = train_model(own, bundle.with_suffix(".normals"), seed, known_anomalies=0)
    for kind in KINDS:
        cases = tested[(tested.label == 0) | (tested.kind == kind)][["path", "label"]]
        taught = train_model(own[own.kind != kind], bundle, seed)
        for found, model in zip(figures.values(), (plain, taught), strict=True):
            found[kind] = pcir.evaluate(model, cases).overall.auroc
    return {"kinds": figures}


def print_table(title, table, form):
    print(f"\n{title}\n\n| | {' | '.join(table.columns)} |\n" + "|---" * table.shape[1] + "|---|")
    for name, cells in table.iterrows():
        print(f"| {name} |", " | ".join("–" if pd.isna(c) else format(c, form) for c in cells), "|")


def print_tables(work):
    """Print the means over seeds of every run in `work`. An organ needs all its labs."""
    runs = pd.DataFrame(json.loads(file.read_text()) for file in sorted(work.glob("*.json")))

    def by_lab(figure, statistic="mean"):
        table = runs.pivot_table(figure, "row", "lab", statistic).reindex(columns=list(LABS))
        return table.reindex([row for row in MODELS | PEERS if row in table.index])

    aurocs = by_lab("auroc")
    organs = {o: aurocs[list(labs)].mean(axis=1, skipna=False) for o, labs in ORGANS.items()}
    organs["Mean"] = pd.DataFrame(organs).mean(axis=1, skipna=False)
    print_table("AUROC by organ", pd.DataFrame(organs), ".3f")
    print_table("AUROC by lab", aurocs, ".3f")
    print_table("Seeds", by_lab("auroc", "count"), ".0f")
    if "sensitivity" in runs:
        print_table("Normal patches flagged, for 5%", by_lab("false_positive_rate"), ".1%")
        print_table("Anomalous patches flagged", by_lab("sensitivity"), ".0%")
        print_table("CPU seconds of training", by_lab("training_cpu_seconds"), ".0f")
    if "kinds" in runs:
        seeds = [pd.DataFrame(figures).T for figures in runs.kinds.dropna()]
        print_table(f"AUROC on a left-out kind, {len(seeds)} seeds", sum(seeds) / len(seeds), ".3f")


def main():
    rows = [*MODELS, *PEERS, "kinds"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", nargs="*", choices=rows, default=rows)
    parser.add_argument("--labs", nargs="+", choices=LABS, default=list(LABS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for seed, row, lab in product(given.seeds, given.rows, given.labs):
        file = given.work / f"{row}-{lab}-{seed}.json"
        if not file.exists() and (row != "kinds" or lab == "shenyang"):
            case, measure = (
                {"row": row, "lab": lab, "seed": seed},
                run_kinds if row == "kinds" else run,
            )
            figures = measure(given.data, file.with_suffix(""), **case)
            write_file(file, json.dumps(case | figures).encode())
            print(file.stem, figures, flush=True)
    print_tables(given.work)


if __name__ == "__main__":
    main()
