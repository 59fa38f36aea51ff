"""Drift: has a site's traffic moved away from what the model was calibrated on?"""

from pcir.drift.batch import BatchDrift
from pcir.drift.monitor import Monitor
from pcir.drift.report import Change, DriftReport, Signal, SlideCheck, SlideReport
from pcir.drift.window import RunningSum, Window

__all__ = [
    "BatchDrift",
    "Change",
    "DriftReport",
    "Monitor",
    "RunningSum",
    "Signal",
    "SlideCheck",
    "SlideReport",
    "Window",
]
