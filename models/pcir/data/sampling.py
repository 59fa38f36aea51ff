"""Moved to `pcir.data`."""

from pcir.data.dataset import balanced_order, grouped

__all__ = ["balanced_order", "grouped"]
