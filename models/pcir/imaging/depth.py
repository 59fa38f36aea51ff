"""Moved."""

from pcir.imaging.formats import significant_bits

__all__ = ["significant_bits"]
