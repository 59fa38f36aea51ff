"""Everything about a model that is measured on normal patches: thresholds and drift references.

It lives outside the graph, so that a site can be added without torch and without a new export.
"""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from pcir.calibration.reference import AnomalyShift, Floats, FourierFeatures, Reference
from pcir.errors import InputError

log = logging.getLogger(__name__)

# A field is stored under its own name, but for this one, which has its name from format 1.
_RENAMED = "covariance_slides", "spread_slides"


def scores_needed(false_alarm_rate: float) -> int:
    """Return the fewest scores whose smallest p-value, 1 / (n + 1), is within the rate."""
    if not 0 < false_alarm_rate < 1:
        raise InputError(
            f"The false-positive rate is {false_alarm_rate}. Use a value between 0 and 1."
        )
    return math.ceil(1 / false_alarm_rate - 1 - 1e-9)


def p_values(normal: NDArray[np.float32], scores: Floats) -> NDArray[np.float64]:
    """Return (1 + the `normal` scores at least as high) / (n + 1). `normal` is ascending."""
    return (1 + len(normal) - normal.searchsorted(scores.astype(np.float32))) / (len(normal) + 1)


@dataclass(frozen=True)
class SiteCalibration:
    """One site's normal patches, or all the training sites' together.

    Attributes:
        scores: Of patches that the detector was not fitted on, ascending.
        slides: The number of each score's slide, or -1 where that is unknown.
        slide_scores: The slide score of each normal slide that was calibrated on whole, ascending.
    """

    scores: NDArray[np.float32]
    slides: NDArray[np.int32]
    reference: Reference
    slide_scores: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))

    def p_values(self, scores: Floats) -> NDArray[np.float64]:
        """Return each score's split conformal p-value."""
        return p_values(self.scores, scores)

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the score above which a patch is flagged."""
        allowed = math.floor(false_alarm_rate * (len(self.scores) + 1) + 1e-9)
        return float(self.scores[-allowed]) if allowed else math.inf

    @property
    def slide_count(self) -> int:
        """How many slides the scores are known to come from."""
        return len(np.unique(self.slides[self.slides >= 0]))

    @property
    def excess_rate(self) -> float:
        """The most by which the false-positive rate on new slides exceeds the stated one.

        That is on average. Slides are exchangeable, and patches are not: a new slide is one of
        n + 1 of like size, and at worst it holds all the highest scores.
        """
        return 1 / (self.slide_count + 1)

    @cached_property
    def digest(self) -> str:
        """A hash that changes when the site is calibrated again."""
        return hashlib.sha256(self.scores.tobytes() + self.reference.mean.tobytes()).hexdigest()


@dataclass(frozen=True)
class Calibration:
    """A bundle's thresholds and drift references, site by site.

    Attributes:
        pooled: The training sites together, with scores raised to the most cautious one's. It
            serves every site that has none of its own, and stays as it is when a site is added.
        training: Each training site's drift reference, by which unknown sites are judged.
    """

    fourier: FourierFeatures
    anomalies: AnomalyShift
    pooled: SiteCalibration
    training: Mapping[str, Reference]
    sites: Mapping[str, SiteCalibration]

    def of(self, site: str) -> SiteCalibration:
        """Return the site's own calibration, or else the pooled one."""
        return self.sites.get(site, self.pooled)

    def trained_at(self) -> list[SiteCalibration]:
        """Return the training sites' calibrations or, if none has its own, the pooled one."""
        return [self.sites[site] for site in self.training if site in self.sites] or [self.pooled]

    def with_cautious_pool(self, others: Iterable[Floats] = ()) -> Self:
        """Raise the pooled threshold, at every rate, to that of each training site.

        An unknown site may be like any of them, or like the `others`, which are sets of scores.
        """
        scores = self.pooled.scores
        above = np.arange(len(scores), 0, -1)  # The count from the top, which sets a rate.
        for own in [*(site.scores for site in self.trained_at()), *map(np.sort, others)]:
            same_rate = above * (len(own) + 1) // (len(scores) + 1)
            scores = np.maximum(scores, own[-same_rate.clip(min=1)].astype(np.float32))
        return replace(self, pooled=replace(self.pooled, scores=scores))

    def with_slide_scores(self, slide_scores: Mapping[str, ArrayLike]) -> Self:
        """Give calibrated sites the slide scores of normal slides that the model did not fit."""
        sites = {
            site: replace(self.sites[site], slide_scores=np.sort(np.asarray(scores, np.float32)))
            for site, scores in slide_scores.items()
            if site in self.sites
        }
        return replace(self, sites={**self.sites, **sites})

    def at_rate(self, false_alarm_rate: float) -> Self:
        """Return the calibration without the sites whose few scores cannot give this rate."""
        needed = scores_needed(false_alarm_rate)
        if len(self.pooled.scores) < needed:
            raise InputError(
                f"The model is calibrated on {len(self.pooled.scores)} patches, and a "
                f"false-positive rate of {false_alarm_rate:g} needs {needed}. Train on more, or "
                "use a higher rate."
            )
        sites = {name: own for name, own in self.sites.items() if len(own.scores) >= needed}
        for name in sorted(self.sites.keys() - sites.keys()):
            found = f"{name} has {len(self.sites[name].scores)} calibration patches"
            log.warning("%s, and this rate needs %d. It counts as not calibrated.", found, needed)
        for name, own in sites.items():
            if own.threshold(false_alarm_rate) == own.scores[-1] == 1:
                raise InputError(
                    f"So many normal patches of {name} score exactly 1 that nothing could be "
                    "flagged there. Import the anomalous --class, as a raw score such as log-odds."
                )
        return replace(self, sites=sites)

    def to_bytes(self) -> bytes:
        """Serialise the calibration as safetensors."""
        parts = asdict(self)
        names = json.dumps({group: list(parts[group]) for group in ("training", "sites")}).encode()
        for group in ("training", "sites"):  # A site's name need not be a valid key.
            parts[group] = dict(enumerate(parts[group].values()))
        parts |= {"lens": parts.pop("fourier"), "names": np.frombuffer(names, np.uint8)}
        return safetensors.numpy.save(dict(_flatten(parts)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Restore a calibration. A field that its format did not have takes its default."""
        tensors = safetensors.numpy.load(data)
        names = json.loads(tensors["names"].tobytes())

        def restore(kind: type, prefix: str) -> Any:
            keys = {one.name: f"{prefix}.{one.name}".replace(*_RENAMED) for one in fields(kind)}
            found = {name: tensors[key] for name, key in keys.items() if key in tensors}
            inner = {"reference": restore(Reference, key)} if (key := keys.get("reference")) else {}
            return kind(**inner, **{name: x if x.ndim else x.item() for name, x in found.items()})

        training, sites = (
            {name: restore(kind, f"{group}.{number}") for number, name in enumerate(names[group])}
            for group, kind in (("training", Reference), ("sites", SiteCalibration))
        )
        fourier, anomalies = restore(FourierFeatures, "lens"), restore(AnomalyShift, "anomalies")
        return cls(fourier, anomalies, restore(SiteCalibration, "pooled"), training, sites)


def _flatten(parts: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    for name, part in parts.items():
        if isinstance(part, dict):
            yield from _flatten(part, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}".replace(*_RENAMED), np.array(part, order="C")
