"""The bundle: a folder that holds one model whole, with its calibration and model card."""

from pcir.bundle.io import (
    CALIBRATION,
    CARD,
    GRAPH,
    INDEX,
    WEIGHTS,
    Bundle,
    check_destination,
    open_bundle,
    write_bundle,
)

__all__ = [
    "CALIBRATION",
    "CARD",
    "GRAPH",
    "INDEX",
    "WEIGHTS",
    "Bundle",
    "check_destination",
    "open_bundle",
    "write_bundle",
]
