"""Drift arithmetic: has a site's traffic moved away from what the model was calibrated on?"""

from pcir.drift.monitor import Monitor
from pcir.drift.report import DriftReport, Signal
from pcir.drift.window import Window

__all__ = ["DriftReport", "Monitor", "Signal", "Window"]
