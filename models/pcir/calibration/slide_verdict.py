from pcir.calibration.slide_score import slide_verdict

__all__ = ["slide_verdict"]
