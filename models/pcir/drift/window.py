"""A site's recent traffic, kept as one running sum for each slide."""

import hashlib
from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pcir.errors import PcirError

WINDOW_SLIDES = 8
UNIT_PATCHES = 32  # Without slide ids, this many consecutive patches stand in for a slide.
_REMEMBERED = 256
_FORMAT_VERSION = 1
_ANONYMOUS = 0


@dataclass
class RunningSum:
    key: int
    count: int
    total: NDArray[np.float64]


class Window:
    """The last `size` slides by first arrival. Slides may interleave, and each counts as one."""

    def __init__(self, size: int = WINDOW_SLIDES) -> None:
        self.tallies: deque[RunningSum] = deque(maxlen=size)
        # Late patches of a slide that has left must not bring it back as a new arrival.
        self._departed: deque[int] = deque(maxlen=_REMEMBERED)

    @property
    def has_slide_ids(self) -> bool:
        return all(tally.key != _ANONYMOUS for tally in self.tallies)

    def add(self, slide: str | None, observation: NDArray[np.floating]) -> None:
        key = _hashed(slide) if slide else _ANONYMOUS
        tally = next((tally for tally in reversed(self.tallies) if tally.key == key), None)
        if tally and (slide or tally.count < UNIT_PATCHES):
            tally.count += 1
            tally.total += observation
        elif key not in self._departed:
            if len(self.tallies) == self.tallies.maxlen and self.tallies[0].key != _ANONYMOUS:
                self._departed.append(self.tallies[0].key)
            self.tallies.append(RunningSum(key, 1, observation.astype(np.float64)))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(
            {
                "format_version": np.array([_FORMAT_VERSION]),
                "size": np.array([self.tallies.maxlen]),
                "keys": np.array([tally.key for tally in self.tallies], np.uint64),
                "counts": np.array([tally.count for tally in self.tallies], np.int64),
                "totals": np.array([tally.total for tally in self.tallies], np.float64),
                "departed": np.array(self._departed, np.uint64),
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = safetensors.numpy.load(data)
        if (version := stored["format_version"].item()) > _FORMAT_VERSION:
            raise PcirError(f"A drift window has format {version}, which needs a newer pcir.")
        window = cls(stored["size"].item())
        keys, counts = stored["keys"].tolist(), stored["counts"].tolist()
        window.tallies.extend(map(RunningSum, keys, counts, stored["totals"].copy()))
        window._departed.extend(stored["departed"].tolist())
        return window


def _hashed(slide: str) -> int:
    """Slide ids can identify a patient, so only their hashes are kept."""
    digest = hashlib.blake2b(slide.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) | 1  # Never _ANONYMOUS.
