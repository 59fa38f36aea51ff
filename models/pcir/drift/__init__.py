"""Drift: has a site's traffic moved away from what the model was calibrated on?"""

# Everything that is imported here is for other packages.
# ruff: noqa: F401
# mypy: implicit-reexport

from pcir.calibration.reference import Floats
from pcir.drift.batch import BatchDrift
from pcir.drift.monitor import Monitor
from pcir.drift.report import Change, DriftReport, Signal, SlideCheck, SlideReport
from pcir.drift.window import RunningSum, Window
