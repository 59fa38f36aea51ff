"""Calibrating sites: their patches are scored, and thresholds are fitted to the scores."""
