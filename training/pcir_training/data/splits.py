"""The names of `pcir_training.splits` that other modules still import from here."""

from pcir_training.splits import MAX_NATIVE_SIDE, Plan, groups, with_patients

__all__ = ["MAX_NATIVE_SIDE", "Plan", "groups", "with_patients"]
