"""Reduced precision: INT8 quantisation, and the parity gate that every export must pass."""
