"""What PCIR is worth where it has most to act on: a trunk fine-tuned on colour, with all labels.

    python benchmarks/pcir_trial.py DATA WORK [--seeds ...] [--weight W] [--tune]

Each of the four colon labs is left out in turn, with the penalty off, on, and on shuffled sites.
The threshold is set for 5% at the training labs together. Finished runs are kept in WORK.
--tune tests on the left-out lab's rows of train.csv, so that valid.csv chooses no weight.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from detection import NORMALS, ORGANS, print_table, split_rows
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pcir.data import open_data
from pcir.storage import write_file
from pcir_training import Backbone, Detector, Scores, Step
from pcir_training.data.loaders import ImageBatches, as_images, read_pixels
from pcir_training.data.stain import random_view
from pcir_training.options import resolve_options
from pcir_training.splits import make_plan, with_shuffled_sites
from pcir_training.trainer.loop import run_loop

SIDE, STEPS, CPU = 64, 90, torch.device("cpu")
ARMS = ("off", "on", "shuffled")


class FineTuned(Detector):
    """Three stages and a linear classifier, all trained. PCIR acts on normal patches' features."""

    keeps_batch_statistics = True

    def __init__(self, anomalies):
        super().__init__(backbone := Backbone("resnet18.tv_in1k", SIDE), 3)
        self.trunk, self.anomalies = backbone.trunk([3]), anomalies
        self.classifier = nn.Linear(self.trunk.channels[0], 1)

    def forward(self, images):
        pooled = self.trunk(images)[0].mean(dim=(2, 3))
        return Scores(self.classifier(pooled)[:, 0], pooled)

    def step(self, images, sites):
        drawn = self.anomalies[torch.randint(len(self.anomalies), (len(images),))]
        # Turned but not restained, so that only the penalty works against the sites' stains.
        logits, pooled, _ = self(random_view(torch.cat([images, as_images(drawn)]), 0))
        labels = (torch.arange(len(logits)) >= len(images)).float()
        return Step(binary_cross_entropy_with_logits(logits, labels), [pooled[: len(sites)]], sites)


def run(given, arm, lab, seed):
    """Return the AUROC and the false-positive rate at `lab`, of a model trained without it."""
    train, own_rows, tested = split_rows(given.data, lab)
    tested = own_rows if given.tune else tested
    recipe = {"learning_rate": 3e-4, "schedule": "cosine", "epochs": 1, "min_steps": STEPS}
    weight = 0 if arm == "off" else given.weight
    options = resolve_options(
        recipe | {"pcir_weight": weight, "max_patches": NORMALS, "seed": seed}
    )
    plan = make_plan(open_data(train.drop(columns="kind")), options)
    fitted = (with_shuffled_sites(plan, seed) if arm == "shuffled" else plan).fitted
    torch.manual_seed(seed)
    detector = FineTuned(torch.stack([read_pixels(row, SIDE) for row in plan.known]))
    run_loop(detector, fitted, SIDE, options, CPU)
    with torch.no_grad():
        own, unseen = (
            np.concatenate([detector.eval()(x).score for x in ImageBatches(rows, SIDE, CPU, lab)])
            for rows in (plan.held_out, list(open_data(tested[["path", "label"]])))
        )
    flagged = unseen[tested.label == 0] > np.quantile(own, 0.95)
    return {"auroc": roc_auc_score(tested.label, unseen), "false_positive_rate": flagged.mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--labs", nargs="+", choices=ORGANS["Colon"], default=ORGANS["Colon"])
    parser.add_argument("--weight", type=float, default=3)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--tune", action="store_true")
    given, runs = parser.parse_args(), []
    given.work.mkdir(parents=True, exist_ok=True)
    for seed, lab, arm in product(given.seeds, given.labs, given.arms):
        name = f"{arm}-{given.weight * (arm != 'off'):g}-{lab}-{seed}{'-tune' * given.tune}"
        if not (file := given.work / f"{name}.json").exists():
            write_file(file, json.dumps(run(given, arm, lab, seed)).encode())
        runs.append({"arm": arm, "lab": lab, **json.loads(file.read_text())})
    for figure, form in (("auroc", ".3f"), ("false_positive_rate", ".1%")):
        table = pd.DataFrame(runs).pivot_table(figure, "arm", "lab", sort=False)
        print_table(figure, table.assign(mean=table.mean(axis=1)), form)


if __name__ == "__main__":
    main()
