"""What PCIR and each part of dense-kNN are worth, on the training manifests alone.

    python benchmarks/ablation.py DATA {pcir,parts} [ROW ...] [--seeds ...]

DATA holds pcam/train.csv and colon/train.csv. Each lab is left out in turn. A cell is the AUROC
there, and the share of its normal patches above a threshold set for 5% at the training labs.
"""

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from pcir.data import balanced_order, open_data
from pcir.evaluation.metrics import auroc
from pcir_training.data.loaders import ImageBatches
from pcir_training.data.splits import make_plan, with_shuffled_sites
from pcir_training.detectors.dense_knn import DenseKnn
from pcir_training.nn.backbones import Backbone
from pcir_training.options import resolve_options
from pcir_training.trainer.loop import run_loop

SIDE, CPU = 96, torch.device("cpu")
NORMALS, TESTED = 680, 250  # Normal patches to fit and hold out; patches of each label to test.
LABS = {"pcam": ("radboud", "utrecht"), "colon": ("torino", "tampa", "warwick")}


def unfreeze_last_block(self, normals):
    DenseKnn.begin(self, normals)
    for name, parameter in self.trunk.named_parameters():
        parameter.requires_grad_("layer2.1.conv" in name)


def one_position(self, features):
    return self.less_own_mean(features).repeat(1, 1, 1, 4)


@dataclass(frozen=True)
class Variant:
    """Dense-kNN with some attributes changed. Any known anomalies all come from one lab."""

    changes: dict = field(default_factory=dict)
    known: int = 0
    weight: float = 0
    shuffled: bool = False
    learning_rate: float | None = None


PARTS = {
    "All parts": Variant(),
    "No solidity": Variant({"term_weights": (1, 0, 0)}),
    "Own mean kept": Variant({"own_mean_share": 0}),
    "Single positions": Variant({"windows": one_position}),
    "Bank of 4,096": Variant({"bank_size": 4096}),
}
SETTINGS = {
    "Default": Variant(),
    "Anomalies from one lab": Variant(known=32),
    "Colour input": Variant({"grey": False}),
    "Fine-tuned trunk": Variant(
        {"begin": unfreeze_last_block, "keeps_batch_statistics": True}, learning_rate=1e-4
    ),
}
ARMS = {"off": {}, "on": {"weight": 0.1}, "shuffled": {"weight": 0.1, "shuffled": True}}
PCIR = {
    f"{setting}, {arm}": replace(variant, **changes)
    for setting, variant in SETTINGS.items()
    for arm, changes in ARMS.items()
} | {"Default, weight 1": Variant(weight=1)}


def fit(variant, rows, seed):
    """Return the trained detector, and the normal rows that were held out for its threshold."""
    given = {"pcir_weight": variant.weight, "learning_rate": variant.learning_rate, "seed": seed}
    # Three epochs are as many steps as the default takes on 2,000 patches.
    options = resolve_options(given | {"epochs": 3, "max_patches": NORMALS, "precision": "fp32"})
    plan = make_plan([row for row in rows if not row.label], options)
    if variant.shuffled:
        plan = with_shuffled_sites(plan, seed)
    lab = plan.sites[seed % len(plan.sites)]
    known = balanced_order([row for row in rows if row.label and row.site == lab], seed)

    torch.manual_seed(seed)
    detector = type("Variant", (DenseKnn,), variant.changes)(Backbone("resnet18", SIDE), 2)
    normals = ImageBatches(plan.fitted, SIDE, CPU, "Fitting")
    with torch.no_grad():
        detector.eval().begin(normals)
    if variant.weight:
        run_loop(detector, plan.fitted, SIDE, options, CPU)
    torch.manual_seed(seed)
    with torch.no_grad():
        detector.eval().finish(normals, ImageBatches(known[: variant.known], SIDE, CPU, "Fitting"))
    return detector, plan.held_out


@torch.no_grad()
def scores(detector, rows):
    return torch.cat([detector(x).score for x in ImageBatches(rows, SIDE, CPU, "Scoring")]).numpy()


def measure(variant, rows, lab, seed):
    """Return the AUROC and the false-positive rate at `lab`, of a model trained without it."""
    detector, held_out = fit(variant, [row for row in rows if row.site != lab], seed)
    threshold = np.quantile(scores(detector, held_out), 0.95)
    own = balanced_order(row for row in rows if row.site == lab)
    tested = [row for label in (0, 1) for row in [r for r in own if r.label == label][:TESTED]]
    found, labels = scores(detector, tested), np.array([row.label for row in tested])
    return auroc(found, labels), (found[~labels] > threshold).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("table", choices=["pcir", "parts"])
    parser.add_argument("rows", nargs="*", help="Only the rows whose names begin like this.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    given = parser.parse_args()
    # Only colon has two real training labs for PCIR to act between.
    variants, tissues = (PCIR, ["colon"]) if given.table == "pcir" else (PARTS, list(LABS))
    rows = {tissue: list(open_data(given.data / tissue / "train.csv")) for tissue in tissues}
    folds = [(rows[tissue], lab) for tissue in tissues for lab in LABS[tissue]]

    print(
        "| |", " | ".join(lab for _, lab in folds), "| Mean |\n" + "|---" * (len(folds) + 2) + "|"
    )
    for name, variant in variants.items():
        if name.startswith(tuple(given.rows) or ""):
            runs = [[measure(variant, *fold, seed) for fold in folds] for seed in given.seeds]
            figures = [*np.mean(runs, axis=0), np.mean(runs, axis=(0, 1))]
            cells = (f"{area:.3f} ({rate:.0%})" for area, rate in figures)
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
