"""A detector and data so small that a test of the loop costs almost nothing."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, normalize

from pcir.data import Dataset, Row
from pcir.imaging.synthetic import synthetic_patch
from pcir_training.detectors import DETECTORS
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.options import resolve_options
from pcir_training.trainer.loop import run_loop

SIDE = 32
CPU = torch.device("cpu")
STAINS = {"a": (1.2, 0.8), "b": (0.7, 1.4), "c": (1.0, 1.0)}
DEFAULTS = {"epochs": 2, "batch_size": 8, "learning_rate": 0.01, "pcir_weight": 1, "device": "cpu"}
EXACT = {"precision": "fp32", "schedule": "constant", "auroc_checks": 0}


class Tiny(Detector):
    """A linear autoencoder with noisy input, so that it depends on the random state too."""

    def __init__(self, backbone=None, site_count=2, *, noise=0.02, summed=False):
        super().__init__(backbone, site_count)
        self.encoder, self.decoder = nn.Linear(48, 8), nn.Linear(8, 48)
        self.unused = nn.Linear(1, 1)
        self.noise, self.summed = noise, summed

    def code(self, images):
        coarse = avg_pool2d(images, SIDE // 4).flatten(1) - 0.5
        z = self.encoder(coarse)
        return z, (self.decoder(z) - coarse).square().mean(dim=1)

    def step(self, images, sites):
        z, errors = self.code(images + self.noise * torch.randn_like(images))
        self.computed_in = z.dtype
        return Step(errors.mean(), [z], sites, 1 / len(images) if self.summed else 1.0)

    def forward(self, images):
        z, errors = self.code(images)
        return Scores(errors, normalize(z))


def register(monkeypatch, kind=Tiny):
    entry = SimpleNamespace(defaults={**DEFAULTS, **EXACT, "optimizer": "adam"}, load=lambda: kind)
    monkeypatch.setitem(DETECTORS, "tiny", entry)


def seeded(kind=Tiny, **arguments):
    torch.manual_seed(0)
    return kind(**arguments)


def options(**given):
    return resolve_options(DEFAULTS | EXACT | {"optimizer": "adam"} | given)


def rows(sites="ab", slides=4, normal=4, anomalous=0):
    rng = np.random.default_rng(0)
    return [
        Row(
            f"{site}/{slide}/{number}",
            synthetic_patch(rng, anomalous=label, stain=STAINS[site], side=SIDE),
            site,
            label,
            f"{site}{slide}",
        )
        for site in sites
        for slide in range(slides)
        for number, label in enumerate([False] * normal + [True] * anomalous)
    ]


def dataset(rows):
    return Dataset("Test rows", lambda: iter(rows))


ROWS = rows()  # Four batches.


def fit(detector, run=None, device=CPU, rows=ROWS, **given):
    run_loop(detector, rows, SIDE, options(**given), device, run)
    return detector


def weights(detector):
    return nn.utils.parameters_to_vector(detector.parameters()).detach().cpu()
