"""Everything about a model that is measured on normal patches: thresholds and drift references.

It lives outside the graph, so that a site can be added without torch and without a new export.
"""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from pcir.drift.features import Floats, FourierFeatures
from pcir.drift.monitor import Monitor
from pcir.drift.reference import AnomalyShift, Reference
from pcir.errors import InputError

log = logging.getLogger(__name__)

# A field is stored under its own name, unless format 1 had another for it.
_STORED_NAMES = {"covariance_slides": "spread_slides"}


def scores_needed(false_alarm_rate: float) -> int:
    """Return the fewest scores whose smallest p-value, 1 / (n + 1), is within the rate."""
    if not 0 < false_alarm_rate < 1:
        raise InputError(
            f"The false-positive rate is {false_alarm_rate}. Use a value between 0 and 1."
        )
    return math.ceil(1 / false_alarm_rate - 1 - 1e-9)


def conformal_p_values(normal: NDArray[np.float32], scores: Floats) -> NDArray[np.float64]:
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
        return conformal_p_values(self.scores, scores)

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the score above which a patch is flagged."""
        allowed = math.floor(false_alarm_rate * (len(self.scores) + 1) + 1e-9)
        return float(self.scores[-allowed]) if allowed else math.inf

    @property
    def slide_count(self) -> int:
        """How many slides the scores are known to come from."""
        return len(np.unique(self.slides[self.slides >= 0]))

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

    def monitor(self, model: str, false_alarm_rate: float) -> Monitor:
        """Hand these references to a drift monitor."""
        return Monitor(self, model, false_alarm_rate)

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
        return replace(self, sites=sites)

    def to_bytes(self) -> bytes:
        """Serialise the calibration as safetensors."""
        groups = {"training": self.training, "sites": self.sites}
        names = json.dumps({group: list(members) for group, members in groups.items()})
        parts = {"lens": self.fourier, "pooled": self.pooled, "anomalies": self.anomalies, **groups}
        tensors = dict(pair for key, part in parts.items() for pair in _flatten(key, part))
        return safetensors.numpy.save(tensors | {"names": np.frombuffer(names.encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Restore a calibration. A field that its format did not have takes its default."""
        tensors = safetensors.numpy.load(data)
        names = json.loads(tensors["names"].tobytes())

        def each(group: str, kind: type) -> dict[str, Any]:
            return {
                name: _restore(f"{group}.{number}", kind, tensors)
                for number, name in enumerate(names[group])
            }

        return cls(
            fourier=_restore("lens", FourierFeatures, tensors),
            anomalies=_restore("anomalies", AnomalyShift, tensors),
            pooled=_restore("pooled", SiteCalibration, tensors),
            training=each("training", Reference),
            sites=each("sites", SiteCalibration),
        )


def _flatten(key: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if isinstance(value, Mapping):  # A site's name need not be a valid key, so sites are numbered.
        for number, member in enumerate(value.values()):
            yield from _flatten(f"{key}.{number}", member)
    elif is_dataclass(value):
        for member in fields(value):
            yield from _flatten(_key(key, member.name), getattr(value, member.name))
    else:
        yield key, np.array(value, order="C")


def _restore(prefix: str, kind: type, tensors: Mapping[str, Floats]) -> Any:
    values = {}
    for member in fields(kind):
        key = _key(prefix, member.name)
        if member.type is Reference:
            values[member.name] = _restore(key, Reference, tensors)
        elif key in tensors or member.default is member.default_factory is MISSING:
            values[member.name] = tensors[key] if tensors[key].ndim else tensors[key].item()
    return kind(**values)


def _key(prefix: str, name: str) -> str:
    return f"{prefix}.{_STORED_NAMES.get(name, name)}"
