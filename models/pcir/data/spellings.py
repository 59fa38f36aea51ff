"""Moved to `pcir.data`."""

from pcir.data.dataset import TRAIN
from pcir.data.labels import Labels

parse_label = Labels().parse

__all__ = ["TRAIN", "parse_label"]
