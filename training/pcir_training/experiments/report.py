"""Until the package imports `experiment` from here."""

from pcir_training.experiments.runner import write_report

__all__ = ["write_report"]
