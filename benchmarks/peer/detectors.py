"""What the default detector is compared with. Each takes rows to fit on, and scores other rows."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pcir.evaluation.baseline import best_baseline
from pcir.imaging.colour import COLOUR_STATISTICS, colour_statistics
from pcir.imaging.decode import read_image, resize

BACKBONE, SIDE = "resnet18.tv_in1k", 96  # The default detector's.
CORESET = 0.002  # About 600 vectors. anomalib's default of a tenth takes hours on a CPU.


def batches(paths):
    """Yield the patches as N×3×H×W, normalised as for ImageNet."""
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    for start in range(0, len(paths), 32):
        pixels = np.stack([resize(read_image(path), SIDE) for path in paths[start : start + 32]])
        yield torch.tensor((pixels / np.float32(255) - mean) / std).permute(0, 3, 1, 2)


def colour(train, tested):
    """Score by the colour statistic that best separates the training rows."""
    fitted, scored = (
        np.stack([colour_statistics(read_image(path)) for path in rows.path])
        for rows in (train, tested)
    )
    chosen = best_baseline(fitted, train.label.to_numpy(bool))
    return scored[:, COLOUR_STATISTICS.index(chosen.name)]


@cache
def _encoder():
    return timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval(), {}


@torch.no_grad()
def _features(paths):
    network, known = _encoder()
    new = [path for path in paths if path not in known]  # The folds of an organ share patches.
    known.update(zip(new, (row for x in batches(new) for row in network(x).numpy()), strict=True))
    return np.stack([known[path] for path in paths])


def linear_probe(train, tested):
    """Score by a logistic regression on the whole backbone's pooled features."""
    regression = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000)
    probe = make_pipeline(StandardScaler(), regression).fit(_features(train.path), train.label)
    return probe.decision_function(_features(tested.path))


def patchcore(train, tested):
    """Score by anomalib's PatchCore, which anomalib's own engine fits to the normal rows."""
    from anomalib.data import Folder
    from anomalib.engine import Engine
    from anomalib.models import Patchcore

    model = Patchcore(
        BACKBONE,
        coreset_sampling_ratio=CORESET,
        pre_processor=Patchcore.configure_pre_processor((SIDE, SIDE)),
        post_processor=False,  # It would clamp most scores to 0.
        evaluator=False,
        visualizer=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        (normal := Path(folder, "normal")).mkdir()
        for number, path in enumerate(map(Path, train.path[train.label == 0])):
            (normal / f"{number}{path.suffix}").write_bytes(path.read_bytes())
        splits = {"test_split_mode": "none", "val_split_mode": "none"}
        engine = Engine(default_root_dir=folder, limit_val_batches=0, enable_progress_bar=False)
        engine.fit(model, Folder("normal", normal, num_workers=0, **splits))
    network = model.model.cpu().eval()
    with torch.no_grad():
        return torch.cat([network(x).pred_score for x in batches(list(tested.path))]).numpy()
