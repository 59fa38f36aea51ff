"""Encoders made invariant before any detector sees them (Smeu et al. 2022), by IRM or LISA."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pcir.data import Row
from pcir.errors import PcirError
from pcir.progress import track
from pcir.storage import inputs_key, write_file
from pcir_training.data.loaders import as_images, read_pixels
from pcir_training.experiments.trials import Trial
from pcir_training.nn.backbones import Backbone
from pcir_training.trainer.devices import choose_device

BATCH_SIZE = 32
LEARNING_RATE = 1e-4
IRM_WEIGHT = 10.0

SiteAndClass = tuple[str, int]


def irm_loss(logits: Tensor, classes: Tensor, sites: Tensor, weight: float) -> Tensor:
    """Return IRMv1's loss (Arjovsky et al. 2019): each site's risk plus its squared slope."""
    scale = logits.new_ones((), requires_grad=True)
    terms = []
    for site in sites.unique():
        risk = cross_entropy(scale * logits[sites == site], classes[sites == site])
        (slope,) = torch.autograd.grad(risk, scale, create_graph=True)
        terms.append(risk + weight * slope.square())
    return torch.stack(terms).mean()


def lisa_partners(
    batch: Sequence[SiteAndClass], cells: Sequence[SiteAndClass], rng: np.random.Generator
) -> list[SiteAndClass]:
    """Pair as LISA does (Yao et al. 2022): one class across sites, or one site across classes."""
    across_sites = rng.random() < 0.5
    partners = []
    for site, kind in batch:
        fitting = [c for c in cells if (c[0] != site, c[1] == kind) == (across_sites, across_sites)]
        partners.append(fitting[rng.integers(len(fitting))] if fitting else (site, kind))
    return partners


def pretrained_encoder(trial: Trial, out: Path) -> Path:
    """Fine-tune the backbone to tell the fold's classes apart, once for all who can share it."""
    options, method, steps = trial.options, trial.arm.encoder, trial.settings["pretraining_steps"]
    facts = ("backbone", "weights", "input_size", "pretraining_steps", "training data")
    key = inputs_key({name: trial.settings.get(name) for name in facts})
    if (path := out / "encoders" / f"{method}-seed-{options.seed}-{key}.safetensors").exists():
        return path
    backbone = Backbone(options.backbone, trial.settings["input_size"], options.weights)
    rng, device = np.random.default_rng(options.seed), choose_device(options.device)
    torch.manual_seed(options.seed)
    members: dict[SiteAndClass, list[Row]] = defaultdict(list)
    for row, kind in trial.fold.content:
        members[row.site, kind].append(row)
    cells = sorted(members)
    trunk = backbone.trunk([4]).to(device).train()
    head = nn.Linear(trunk.channels[0], max(kind for _, kind in cells) + 1).to(device)
    optimizer = torch.optim.Adam([*trunk.parameters(), *head.parameters()], LEARNING_RATE)

    def draw(batch: Sequence[SiteAndClass]) -> tuple[Tensor, Tensor]:
        rows = [members[cell][rng.integers(len(members[cell]))] for cell in batch]
        pixels = torch.stack([read_pixels(row, backbone.side) for row in rows])
        return as_images(pixels.to(device)), torch.tensor([c[1] for c in batch], device=device)

    def classify(images: Tensor) -> Tensor:
        logits: Tensor = head(trunk(images)[0].mean(dim=(2, 3)))
        return logits

    for step in track(range(steps), f"Pretraining the {trial.arm.name}"):
        batch = [cells[index] for index in rng.integers(len(cells), size=BATCH_SIZE)]
        images, classes = draw(batch)
        if method == "irm":
            sites = torch.tensor(np.unique([c[0] for c in batch], return_inverse=True)[1])
            # A constant classifier has no slope either, so the penalty waits for one that works.
            weight = IRM_WEIGHT if step >= steps // 2 else 0
            loss = irm_loss(classify(images), classes, sites.to(device), weight)
        else:
            others, their_classes = draw(lisa_partners(batch, cells, rng))
            share = rng.beta(2, 2)
            logits = classify(share * images + (1 - share) * others)
            loss = share * cross_entropy(logits, classes)
            loss = loss + (1 - share) * cross_entropy(logits, their_classes)
        if not loss.isfinite():
            raise PcirError(f"The {trial.arm.name}'s loss is {loss.item()} at step {step}.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    # timm wraps some architectures, which prefixes their weights' names.
    state = trunk.network.cpu().state_dict()
    state = {name.removeprefix("model."): value.contiguous() for name, value in state.items()}
    write_file(path, safetensors.torch.save(state))
    return path
