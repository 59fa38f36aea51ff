"""Moved to `pcir.data`."""

from pcir.data.dataset import TRAIN

__all__ = ["TRAIN"]
