"""Split conformal calibration: from scores to p-values and verdicts, site by site."""
