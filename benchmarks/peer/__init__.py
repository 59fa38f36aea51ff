"""What users run today: anomalib's STFPM behind a hand-made BentoML service."""
