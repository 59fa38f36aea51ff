"""Judges a window of traffic against a bundle's calibration."""

import hashlib
from typing import TYPE_CHECKING

from pcir.drift.reference import Reference
from pcir.drift.report import Basis, DriftReport, Signal, State
from pcir.drift.signals import Comparison, Traffic, anomaly_rate
from pcir.drift.window import WINDOW_SLIDES, Window
from pcir.evaluation.metrics import MIN_SLIDES

if TYPE_CHECKING:
    from pcir.calibration.conformal import Calibration

MIN_PATCHES = 32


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
        calibration, traffic = self._calibration, Traffic.of(window)
        profile = calibration.of(site)
        # A site that the bundle does not know is judged by the training site that it is most like.
        references = [profile.reference]
        if site not in calibration.sites:
            references += calibration.training.values()
        basis, signals = min(
            (self._compare(traffic, reference, window.has_slide_ids) for reference in references),
            key=lambda judged: max(s.value / s.threshold for s in judged[1].values()),
        )
        flags = (profile.scores > profile.threshold(self._rate)).astype(float)
        slides = profile.slides if basis == "slides" else None
        signals["anomaly_rate"] = anomaly_rate(traffic, self._rate, flags, slides)

        patches = sum(tally.count for tally in window.tallies)
        is_warm = len(window.tallies) >= WINDOW_SLIDES and patches >= MIN_PATCHES
        causes = [name for name, s in signals.items() if is_warm and s.value > s.threshold]
        return DriftReport(
            site=site,
            state=_state(causes) if is_warm else "warming_up",
            causes=causes,
            basis=basis,
            slides=len(window.tallies),
            patches=patches,
            signals=signals,
        )

    def _compare(
        self, traffic: Traffic, reference: Reference, has_slide_ids: bool
    ) -> tuple[Basis, dict[str, Signal]]:
        by_slide = has_slide_ids and reference.spread_slides >= MIN_SLIDES
        comparison = Comparison(traffic, reference, self._calibration.anomalies, by_slide)
        signals = {"acquisition": comparison.acquisition(), "features": comparison.features()}
        return "slides" if by_slide else "patches", signals


def _state(causes: list[str]) -> State:
    if not causes:
        return "stable"
    return "elevated" if causes == ["anomaly_rate"] else "drift"
