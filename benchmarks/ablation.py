"""What each part of region-kNN is worth, on parts of the training manifests alone.

    python benchmarks/ablation.py DATA_FOLDER [ROW ...]

DATA_FOLDER holds pcam/train.csv and idc/train.csv. Each row changes one thing in the default.
"""

import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from pcir.data import open_data
from pcir.data.sampling import balanced_order, grouped
from pcir.evaluation.metrics import auroc
from pcir_training.data.loaders import Images
from pcir_training.detectors.region_knn import RegionKnn
from pcir_training.nn.backbones import Backbone
from pcir_training.options import resolve_options
from pcir_training.trainer.loop import run_loop

FITTED, TESTED = 500, 400  # Normal patches fitted, and patches of each label tested, at each site.
CPU = torch.device("cpu")


def own_orientation_only(self, batches, count):
    return RegionKnn.views(self, batches, count=1)


def coreset_bank(self, normals, anomalies):
    """Greedy k-centre selection, as in PatchCore, in place of a uniform sample."""
    regions = torch.cat(list(self.views(normals, count=2)))
    chosen, closest = [0], regions @ regions[0]
    while len(chosen) < self.normals.capacity:
        chosen.append(int(closest.argmin()))
        closest = torch.maximum(closest, regions @ regions[chosen[-1]])
    self.normals.vectors = regions[chosen]


def pseudo_anomalies(self, normals, anomalies):
    """Two normal patches laid over each other stand in for crowded tissue."""
    RegionKnn.finish(self, normals, ((x + x.roll(1, 0)) / 2 for x in normals))
    self.evidence_weight.fill_(0.5)


def fine_tuned(self, normals):
    RegionKnn.begin(self, normals)
    for name, parameter in self.trunk.named_parameters():
        parameter.requires_grad_("layer2.1.conv" in name)


@dataclass(frozen=True)
class Variant:
    changes: dict = field(default_factory=dict)
    weight: float = 0
    known: int = 0
    side: int = 96


VARIANTS = {
    "PCIR off": Variant(),
    "PCIR 0.01": Variant(weight=0.01),
    "PCIR 0.1": Variant(weight=0.1),
    "PCIR 1": Variant(weight=1),
    "PCIR 0.1, last block fine-tuned": Variant({"begin": fine_tuned}, weight=0.1),
    "Colour input": Variant({"grey": False}),
    "All regions count alike": Variant({"importance": lambda self, images: 1}),
    "No whitening": Variant({"ridge": 1e9}),
    "No turned or restained views in the bank": Variant({"views": own_orientation_only}),
    "Coreset bank": Variant({"finish": coreset_bank}),
    "Pseudo-anomalies": Variant({"finish": pseudo_anomalies}),
    "6×6 regions": Variant({"grid": 6}),
    "Stage 1": Variant({"stage": 1}),
    "Stage 3": Variant({"stage": 3}),
    "50 px input": Variant(side=50),
    "32 known anomalies": Variant(known=32),
    "32 known anomalies, 50 px input": Variant(known=32, side=50),
}


def fit(variant, normal, anomalous):
    torch.manual_seed(0)
    detector = type("Variant", (RegionKnn,), variant.changes)(Backbone("resnet18", variant.side), 1)
    normals = Images(normal, variant.side, CPU, "Fitting")
    with torch.no_grad():
        detector.eval().begin(normals)
    if variant.weight:
        # As many steps as the default takes on 2,000 patches.
        options = resolve_options({"pcir_weight": variant.weight, "epochs": 3})
        run_loop(detector, normal, variant.side, options, CPU)
    with torch.no_grad():
        known = Images(anomalous[: variant.known], variant.side, CPU, "Fitting")
        detector.eval().finish(normals, known)
    return detector


@torch.no_grad()
def scores(detector, rows, side):
    return torch.cat([detector(x).score for x in Images(rows, side, CPU, "Scoring")]).numpy()


def by_label(rows):
    rows = balanced_order(rows)
    return [row for row in rows if not row.label], [row for row in rows if row.label]


def measure(variant, fit_rows, test_rows):
    """AUROC, and the false alarms of a threshold that was set for 5% where the model was fitted."""
    normal, anomalous = by_label(fit_rows)
    detector = fit(variant, normal[:FITTED], anomalous)
    threshold = np.quantile(scores(detector, normal[FITTED:][:TESTED], variant.side), 0.95)
    tested = [row for rows in by_label(test_rows) for row in rows[:TESTED]]
    found, labels = scores(detector, tested, variant.side), np.array([r.label for r in tested])
    return f"{auroc(found, labels):.3f}", f"{(found[~labels] > threshold).mean():.0%}"


def main(folder, *names):
    pcam = list(open_data(Path(folder, "pcam/train.csv")))
    radboud, utrecht = ([row for row in pcam if row.site == s] for s in ("radboud", "utrecht"))
    patients = grouped(open_data(Path(folder, "idc/train.csv")), lambda row: row.slide)
    random.Random(0).shuffle(patients)
    first, second = ([row for rows in patients[i::2] for row in rows] for i in (0, 1))

    print("| | To Radboud | False alarms | To Utrecht | False alarms | idc |\n" + "|---" * 6 + "|")
    for name in names or VARIANTS:
        variant = VARIANTS[name]
        cells = [*measure(variant, utrecht, radboud), *measure(variant, radboud, utrecht)]
        print("|", " | ".join([name, *cells, measure(variant, first, second)[0]]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
