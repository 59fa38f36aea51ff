"""`pcir experiment`: detectors, with and without PCIR, on environments that they never saw."""
