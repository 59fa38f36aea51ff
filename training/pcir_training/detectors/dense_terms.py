"""What labels and diagnoses teach a dense detector: a linear head, and the weight of each term.

It all works on a few numbers for each patch, so cross-validation costs next to nothing.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pcir.data import Row
from pcir.evaluation.metrics import auroc
from pcir.imaging.colour import COLOUR_STATISTICS

NORMAL, ANOMALOUS, DIAGNOSED = range(3)  # The last is an unlabelled tile of an anomalous slide.

RIDGE = 0.7  # Of standardised features. Less learns the training slides, and not the lesion.
LESION_SHARES = (1 / 2, 1 / 3, 1 / 5, 1 / 5)  # Of a diagnosed slide's tiles, round by round.
NOVELTY_ALLOWANCE = 1.5  # How many standard deviations the other terms may take off novelty.
FOLDS = 5
MARGIN = 0.25  # Over the root of the number of cases: an AUROC's gain that chance would not give.
MIN_DEVIATION = 1e-4


@dataclass(frozen=True)
class Examples:
    """The training patches, each in two views: as it is, and as from another site."""

    pooled: Tensor  # The head's input, averaged over the patch: N×2×D.
    novelty: Tensor  # Against normal patches of the other folds: N×2.
    colours: Tensor  # The colour statistics, of which one may become a term: N×2×S.
    kinds: Tensor  # NORMAL, ANOMALOUS or DIAGNOSED. It and the rest have a number for each patch.
    sites: Tensor
    slides: Tensor
    folds: Tensor

    def __getitem__(self, chosen: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def can_teach(self) -> bool:
        """Whether there are normal patches, and others."""
        return 1 < int((self.kinds == NORMAL).sum()) < len(self.kinds)

    def standardise(self, values: Tensor, among: Tensor | bool = True) -> Tensor:
        """Express N×2×… values in standard deviations of the normal patches as they are."""
        normal = values[(self.kinds == NORMAL) & among, 0]
        deviation, mean = torch.std_mean(normal, dim=0, correction=0)
        return (values - mean) / deviation.clamp(min=MIN_DEVIATION)


class Weights(NamedTuple):
    """How much the head and one colour statistic count, beside novelty's 1."""

    head: float = 0
    colour: float = 0
    statistic: int = 0

    def shares(self) -> list[float]:
        """Scale the weights of novelty, colour and the head, so that the score's spread stays."""
        return [w / math.hypot(1, self.colour, self.head) for w in (1, self.colour, self.head)]

    def mix(self, terms: Tensor) -> Tensor:
        """Score …×(2 + S) standardised terms: novelty, the head, and each colour statistic."""
        total = terms[..., [0, 2 + self.statistic, 1]] @ torch.tensor(self.shares())
        return total.maximum(terms[..., 0] - NOVELTY_ALLOWANCE)


# The usual weights come first. Each of the others has the share of `MARGIN` that it must win by.
FOR_LABELS = {
    Weights(2): 0,
    **{Weights(head): 1 / 3 for head in (1, 3, 0.5, 0)},
    **{
        Weights(head, colour, statistic): 1
        for statistic in range(len(COLOUR_STATISTICS))
        for head, colour in ((0, 1), (1, 1), (2, 1), (1, 3), (1, 10))
    },
}
# Diagnoses give a few dozen noisy cases, on which a colour statistic, or novelty alone, would
# win by chance.
FOR_DIAGNOSES = {Weights(3): 0, Weights(1): 1, Weights(0.5): 1}


def describe_rows(rows: Sequence[Row]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Number each row's kind, site, slide and fold.

    Folds are sites where two or more have anomalies, and otherwise patients or slides.
    """
    kinds = torch.tensor([DIAGNOSED if row.label is None else int(row.label) for row in rows])
    sites, normal = _numbered(row.site for row in rows), kinds == NORMAL
    # Normal patches of no known slide are compared with diagnosed slides in sets of that size.
    slides = _numbered((r.site, r.patient, r.slide or n // 32) for n, r in enumerate(rows))
    choices = [_numbered(row.group or n for n, row in enumerate(rows)), torch.arange(len(rows))]
    if len(sites[~normal].unique()) > 1:
        choices.insert(0, sites)
    folds = next(own % FOLDS for own in choices if len((own[normal] % FOLDS).unique()) > 1)
    return kinds, sites, slides, folds


def fit_head(examples: Examples) -> Tensor:
    """Return the direction of a regularised linear discriminant between anomalous and normal.

    Diagnoses make it multiple-instance learning: at first all of an anomalous slide's tiles count
    as anomalous, and then ever fewer of its highest.
    """
    deviation, mean = torch.std_mean(examples.pooled, dim=(0, 1))
    deviation = deviation.clamp(min=MIN_DEVIATION)
    views = (examples.pooled - mean) / deviation
    covariance = torch.einsum("nvd,nve->de", views, views) / views.shape[:2].numel()
    whiten = torch.linalg.inv(covariance + RIDGE * torch.eye(len(mean)))
    # Against its own site's normals, an anomaly does not teach the head that site's stain.
    features, normal = views.mean(dim=1), examples.kinds == NORMAL
    for site in examples.sites.unique():
        own = examples.sites == site
        features[own] -= views[own & normal if (own & normal).any() else normal].mean(dim=(0, 1))

    novelty = examples.standardise(examples.novelty).mean(dim=1)
    slides = _slides(examples, DIAGNOSED)
    lesions, labelled = slides, features[examples.kinds == ANOMALOUS].sum(dim=0)
    # Tiles are ranked by what other slides teach, or they would choose themselves.
    for share in LESION_SHARES if len(slides) + bool(labelled.any()) > 1 else ():
        sums = torch.stack([features[tiles].sum(dim=0) for tiles in lesions])
        directions = (labelled + sums.sum(dim=0) - sums) @ whiten
        lesions = []
        for tiles, direction in zip(slides, directions, strict=True):
            evidence = features @ direction
            scores = evidence / evidence[normal].std().clamp(min=MIN_DEVIATION)
            lesions.append(_highest(tiles, scores + novelty, share))
    direction = whiten @ sum((features[tiles].sum(dim=0) for tiles in lesions), labelled)
    return normalize(direction, dim=0) / deviation


def choose_weights(examples: Examples) -> tuple[Weights, list[Tensor]]:
    """Choose by cross-validated AUROC. Also return each site's normal patches' scores under it."""
    labelled = (examples.kinds == ANOMALOUS).sum() > len(_slides(examples, DIAGNOSED))
    candidates = FOR_LABELS if labelled else FOR_DIAGNOSES
    usual = next(iter(candidates))
    head = torch.full_like(examples.novelty, math.nan)
    for fold in examples.folds.unique():
        own = examples.folds == fold
        if (others := examples[~own]).can_teach:
            head[own] = examples.standardise(examples.pooled @ fit_head(others), ~own)[own]
    plain = examples.standardise(torch.cat([examples.novelty[..., None], examples.colours], -1))
    terms = torch.cat([plain[..., :1], head[..., None], plain[..., 1:]], dim=-1)[:, 0]
    tested = head[:, 0].isfinite()
    examples, terms = examples[tested], terms[tested]
    if not examples.can_teach:
        return usual, []

    def gain(weights: Weights, chosen: Tensor) -> float:
        own_terms, own = terms[chosen], examples[chosen]
        (area, cases), (usual_area, _) = (_auroc(w.mix(own_terms), own) for w in (weights, usual))
        return area - usual_area - candidates[weights] * MARGIN / math.sqrt(cases)

    # Colour travels worst, so it must gain at every site, and not only on the whole.
    whole = [torch.ones(len(terms), dtype=torch.bool)]
    each = [own for n in examples.sites.unique() if examples[own := examples.sites == n].can_teach]
    best = max(candidates, key=lambda w: min(gain(w, x) for x in (w.colour and each) or whole))
    scores, sites = (x[examples.kinds == NORMAL] for x in (best.mix(terms), examples.sites))
    return best, [scores[sites == site] for site in sites.unique()]


def _auroc(scores: Tensor, examples: Examples) -> tuple[float, int]:
    """Rank labelled patches and diagnosed slides within their sites, and count the cases."""
    normal = examples.kinds == NORMAL
    for site in examples.sites[normal].unique():
        own = examples.sites == site
        scores[own] -= scores[own & normal].mean()
    by_slide = [
        torch.tensor([scores[_highest(own, scores, LESION_SHARES[-1])].mean() for own in slides])
        for slides in (_slides(examples, NORMAL), _slides(examples, DIAGNOSED))
    ]
    total, cases = 0.0, 0
    for low, high in ((scores[normal], scores[examples.kinds == ANOMALOUS]), by_slide):
        if count := min(len(low), len(high)):
            labels = torch.arange(len(low) + len(high)) >= len(low)
            total += count * auroc(torch.cat([low, high]).numpy(), labels.numpy())
            cases += count
    return total / cases, cases


def _slides(examples: Examples, kind: int) -> list[Tensor]:
    """List the patches of one kind on each slide."""
    patches = (examples.kinds == kind).nonzero()[:, 0]
    slides, order = examples.slides[patches].sort(stable=True)
    return list(patches[order].split(slides.unique(return_counts=True)[1].tolist()))


def _highest(tiles: Tensor, scores: Tensor, share: float) -> Tensor:
    return tiles[scores[tiles].topk(max(round(share * len(tiles)), 1)).indices]


def _numbered(keys: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
