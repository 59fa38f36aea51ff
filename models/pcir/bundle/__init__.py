"""The bundle: a folder that holds one model whole, with its calibration and model card."""

from pcir.bundle.io import (
    Bundle,
    NoBetterThanChance,
    check_destination,
    lost_sites,
    open_bundle,
    refuse_chance,
    refuse_lost_sites,
    reopening,
    write_bundle,
)
from pcir.bundle.metadata import CALIBRATION, CARD, FITTED, GRAPH, INDEX, NEIGHBOURS, WEIGHTS

__all__ = [
    "CALIBRATION",
    "CARD",
    "FITTED",
    "GRAPH",
    "INDEX",
    "NEIGHBOURS",
    "WEIGHTS",
    "Bundle",
    "NoBetterThanChance",
    "check_destination",
    "lost_sites",
    "open_bundle",
    "refuse_chance",
    "refuse_lost_sites",
    "reopening",
    "write_bundle",
]
