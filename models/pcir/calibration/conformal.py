"""Everything about a model that is measured on normal patches: thresholds and drift references.

It lives outside the graph, so that a site can be added without torch and without a new export.
"""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pcir.drift.reference import AnomalyShift, Floats, FourierFeatures, Reference
from pcir.errors import InputError

log = logging.getLogger(__name__)


def patches_needed(false_alarm_rate: float) -> int:
    """The fewest calibration scores whose smallest p-value, 1 / (n + 1), is within the rate."""
    if not 0 < false_alarm_rate < 1:
        raise InputError(
            f"The false-alarm rate is {false_alarm_rate}. Use a value between 0 and 1."
        )
    return math.ceil(1 / false_alarm_rate - 1 - 1e-9)


@dataclass(frozen=True)
class SiteCalibration:
    """One site's normal patches, or all the training sites' together.

    Attributes:
        scores: Of patches that the detector was not fitted on, ascending.
        slides: The number of each score's slide, or -1 where that is unknown.
    """

    scores: NDArray[np.float32]
    slides: NDArray[np.int32]
    reference: Reference

    def p_value(self, score: float) -> float:
        at_least = len(self.scores) - int(self.scores.searchsorted(np.float32(score)))
        return (1 + at_least) / (len(self.scores) + 1)

    def threshold(self, false_alarm_rate: float) -> float:
        """The score above which a patch is flagged."""
        allowed = math.floor(false_alarm_rate * (len(self.scores) + 1) + 1e-9)
        return float(self.scores[-allowed]) if allowed else math.inf

    @property
    def slide_count(self) -> int:
        return len(np.unique(self.slides[self.slides >= 0]))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.scores.tobytes() + self.reference.mean.tobytes()).hexdigest()


@dataclass(frozen=True)
class Calibration:
    """A bundle's profiles.

    Attributes:
        pooled: The training sites together. It serves every site without a profile of its own,
            and stays as it is when a site is added.
        training: Each training site's drift reference, by which unknown sites are judged.
    """

    lens: FourierFeatures
    anomalies: AnomalyShift
    pooled: SiteCalibration
    training: Mapping[str, Reference]
    sites: Mapping[str, SiteCalibration]

    def of(self, site: str) -> SiteCalibration:
        return self.sites.get(site, self.pooled)

    def at_rate(self, false_alarm_rate: float) -> Self:
        """Without the sites whose few scores cannot give this rate."""
        needed = patches_needed(false_alarm_rate)
        if len(self.pooled.scores) < needed:
            raise InputError(
                f"The model is calibrated on {len(self.pooled.scores)} patches, and a false-alarm "
                f"rate of {false_alarm_rate:g} needs {needed}. Train on more, or use a higher rate."
            )
        sites = {name: own for name, own in self.sites.items() if len(own.scores) >= needed}
        for name in sorted(self.sites.keys() - sites.keys()):
            log.warning(
                "%s has %d calibration patches, and this false-alarm rate needs %d, so it is "
                "treated as not calibrated.",
                *(name, len(self.sites[name].scores), needed),
            )
        return replace(self, sites=sites)

    def to_bytes(self) -> bytes:
        names = json.dumps({"training": list(self.training), "sites": list(self.sites)})
        tensors = {"names": np.frombuffer(names.encode(), np.uint8)}
        tensors |= _flatten("lens", self.lens) | _flatten("pooled", self.pooled)
        tensors |= _flatten("anomalies", self.anomalies)
        for number, reference in enumerate(self.training.values()):
            tensors |= _flatten(f"training.{number}", reference)
        for number, profile in enumerate(self.sites.values()):
            tensors |= _flatten(f"sites.{number}", profile)
        return safetensors.numpy.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = safetensors.numpy.load(data)
        names = json.loads(tensors["names"].tobytes())

        def each(group: str, kind: type) -> dict[str, Any]:
            return {
                name: _restore(f"{group}.{number}", kind, tensors)
                for number, name in enumerate(names[group])
            }

        return cls(
            lens=_restore("lens", FourierFeatures, tensors),
            anomalies=_restore("anomalies", AnomalyShift, tensors),
            pooled=_restore("pooled", SiteCalibration, tensors),
            training=each("training", Reference),
            sites=each("sites", SiteCalibration),
        )


def _flatten(prefix: str, record: Any) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {}
    for field in fields(record):
        name, value = f"{prefix}.{field.name}", getattr(record, field.name)
        if field.type is Reference:
            tensors |= _flatten(name, value)
        else:
            tensors[name] = np.array(value, order="C")
    return tensors


def _restore(prefix: str, kind: type, tensors: Mapping[str, Floats]) -> Any:
    values = {}
    for field in fields(kind):
        name = f"{prefix}.{field.name}"
        if field.type is Reference:
            values[field.name] = _restore(name, Reference, tensors)
        else:
            values[field.name] = tensors[name] if tensors[name].ndim else tensors[name].item()
    return kind(**values)
