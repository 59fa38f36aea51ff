"""Judges a window of traffic against a bundle's calibration."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from pcir.drift.report import DriftReport, Signal, State
from pcir.drift.window import WINDOW_SLIDES, Window

if TYPE_CHECKING:
    from pcir.calibration import Calibration


class Monitor:
    def __init__(self, model: str, calibration: "Calibration", false_alarm_rate: float) -> None:
        self._model = model
        self._calibration = calibration
        self._rate = false_alarm_rate

    def key(self, site: str) -> str:
        """Names all that a site's window depends on, so that adding a hospital resets no other."""
        parts = f"{self._model} {self._calibration.of(site).digest} {self._rate}"
        return hashlib.sha256(parts.encode()).hexdigest()[:32]

    def report(self, site: str, window: Window) -> DriftReport:
        if not window.tallies:
            return DriftReport(site=site, state="warming_up")
        counts = np.array([tally.count for tally in window.tallies])
        mean = np.mean([tally.total / tally.count for tally in window.tallies], axis=0)
        reference = self._calibration.of(site).reference
        gap = mean[:-1] - reference.mean
        spread = np.sqrt(np.diag(reference.between + reference.within))
        signals = {
            "acquisition": Signal(float(np.abs(gap / (spread + 1e-6))[:6].max()), 1.5),
            "features": Signal(float((gap[6:] ** 2).sum()), 0.2),
            "anomaly_rate": Signal(float(mean[-1]), self._rate + 0.15),
        }
        causes = [name for name, signal in signals.items() if signal.value > signal.threshold]
        state: State = (
            "stable" if not causes else "elevated" if causes == ["anomaly_rate"] else "drift"
        )
        if len(counts) < WINDOW_SLIDES:
            state, causes = "warming_up", []
        return DriftReport(
            site=site,
            state=state,
            causes=causes,
            slides=len(counts),
            patches=int(counts.sum()),
            signals=signals,
        )
