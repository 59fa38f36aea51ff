from pcir.calibration.reference import Floats

__all__ = ["Floats"]
