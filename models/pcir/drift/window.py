"""A site's recent traffic, kept as one running sum for each slide."""

import hashlib
import hmac
import json
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pcir.calibration.reference import Floats
from pcir.errors import PcirError
from pcir.provenance import check_format_version

WINDOW_SLIDES = 8
RUN_PATCHES = 32  # Without slide ids, this many consecutive patches stand in for a slide.
RETURN_SECONDS = 600  # An id that comes back after a longer pause is another slide or scan.
_RESCAN_PATCHES = 8  # The fewest new patches that are compared with a slide's earlier ones.
_FORMAT_VERSION = 2
_PLAIN_FIELDS = ("first_seen", "last_seen", "site_in_drift")


@dataclass
class RunningSum:
    """The observations of some patches, added up. It takes the same memory for any number.

    `count` patches of tissue make up `total`, which is empty until then. `background` are glass.
    """

    count: int = 0
    total: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    background: int = 0

    @classmethod
    def of(cls, observations: Sequence[Floats | None]) -> Self:
        """Add up observations, with None for each patch of bare glass."""
        tissue = [observation for observation in observations if observation is not None]
        total = np.array(tissue).sum(axis=0, dtype=np.float64) if tissue else np.zeros(0)
        return cls(len(tissue), total, len(observations) - len(tissue))

    @property
    def mean(self) -> Floats:
        """The mean observation of the tissue patches."""
        return self.total / self.count

    @property
    def background_share(self) -> float:
        """The share of the patches that are bare glass."""
        return self.background / max(self.background + self.count, 1)

    def add(self, observation: Floats | None) -> None:
        """Add a tissue patch's observation, or None for a patch of bare glass."""
        if observation is None:
            self.background += 1
        else:
            self.total = self.total + observation if self.count else observation.astype(np.float64)
            self.count += 1

    def __add__(self, other: "RunningSum") -> "RunningSum":
        both = self.count and other.count
        total = self.total + other.total if both else (self if self.count else other).total
        return RunningSum(self.count + other.count, total, self.background + other.background)

    def to_json(self) -> dict[str, Any]:
        """Return plain values, from which `from_json` makes the same sum."""
        return {"count": self.count, "total": self.total.tolist(), "background": self.background}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Restore what `to_json` gave."""
        return cls(stored["count"], np.array(stored["total"], np.float64), stored["background"])


@dataclass(frozen=True, slots=True)
class SlideId:
    """Which slide a patch is from. Ids can identify a patient, so a window may keep only hashes.

    The two hashes, empty where there is no id, are together the slide's identity, so a patient with
    no slide id is one slide. `slide` and `patient` are the ids as given, where they may be kept.
    """

    hash: str = ""
    patient_hash: str = ""
    slide: str | None = field(default=None, compare=False)
    patient: str | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, slide: str | None, patient: str | None = None, *, key: bytes = b"", keep: bool = False
    ) -> Self:
        """Identify a slide by hashes under a secret `key`."""
        hashed, patient_hashed = (_keyed(_digest(n), key) if n else "" for n in (slide, patient))
        return cls(hashed, patient_hashed, slide if keep else None, patient if keep else None)

    def matches(self, other: "SlideId") -> bool:
        """Say whether `other` has each id that this one has."""
        return self.hash in ("", other.hash) and self.patient_hash in ("", other.patient_hash)


ANONYMOUS = SlideId()


@dataclass(eq=False)
class WindowSlide:
    """A slide in a window, or a run of patches that came without an id.

    Attributes:
        first_seen, last_seen: Unix time, or 0 if unknown.
        examined: What `sums` was when the slide was last examined for a rescan.
        site_in_drift: Whether the window's mean has been in drift with this slide in it.
    """

    id: SlideId
    sums: RunningSum = field(default_factory=RunningSum)
    first_seen: float = 0.0
    last_seen: float = 0.0
    first_patch: str | None = None
    examined: RunningSum = field(default_factory=RunningSum)
    site_in_drift: bool = False

    def takes(self, observation: Floats | None, time: float) -> bool:
        """Say whether a patch with this slide's id belongs to it, rather than to a new one."""
        if self.id != ANONYMOUS:
            return not self.last_seen or time - self.last_seen <= RETURN_SECONDS
        if observation is None and not self.sums.count:  # A run of glass is one, however long.
            return True
        return max(self.sums.count, self.sums.background) < RUN_PATCHES


class Window:
    """The last `size` slides by first arrival. Slides may interleave, and each counts as one.

    `drift_since` is when the present alarm began. `on_leaving` is given each slide as it leaves.
    """

    def __init__(self, size: int = WINDOW_SLIDES) -> None:
        self.size = size
        self.slides: deque[WindowSlide] = deque()
        self.drift_since: float | None = None
        self.on_leaving: Callable[[WindowSlide], object] = lambda slide: None
        self._newest: dict[SlideId, WindowSlide] = {}

    def extend(
        self,
        slide: SlideId,
        observations: Iterable[Floats | None],
        *,
        time: float = 0.0,
        name: str | None = None,
    ) -> None:
        """Add patches of one slide, which came at `time`. `name` is the first one's."""
        current = self._newest.get(slide)
        for observation in observations:
            if current is None or not current.takes(observation, time):
                current = self.append(WindowSlide(slide, first_seen=time, first_patch=name))
            current.sums.add(observation)
            current.last_seen = max(current.last_seen, time)

    def append(self, slide: WindowSlide) -> WindowSlide:
        """Add a slide as the newest, and let the oldest go if the window is full."""
        self.slides.append(slide)
        self._newest[slide.id] = slide
        if len(self.slides) > self.size:
            oldest = self.slides.popleft()
            if self._newest[oldest.id] is oldest:
                del self._newest[oldest.id]
            self.on_leaving(oldest)
        return slide

    def split_rescan(
        self, slide: SlideId, is_rescan: Callable[[RunningSum, RunningSum], bool]
    ) -> None:
        """Make a slide's latest patches a slide of their own, if they are from another scan.

        Otherwise a broken scan under an id that is in use would be diluted by the sound one.
        """
        current = self._newest.get(slide)
        if current is None or slide == ANONYMOUS:
            return
        earlier, now = current.examined, current.sums
        total = now.total - earlier.total if earlier.count else now.total
        latest = RunningSum(now.count - earlier.count, total, now.background - earlier.background)
        if latest.count + latest.background < _RESCAN_PATCHES:
            return
        # Glass that runs on into the newest slide's tissue is that slide's own edge.
        has_glass = max(earlier.background_share, latest.background_share) > 0.5
        if not (has_glass and current is self.slides[-1]) and is_rescan(earlier, latest):
            current.sums = replace(earlier)
            current = self.append(WindowSlide(slide, latest, current.last_seen, current.last_seen))
        current.examined = replace(current.sums)

    def to_bytes(self) -> bytes:
        """Serialise the window."""
        sums = [part for slide in self.slides for part in (slide.sums, slide.examined)]
        slides = [
            {name: getattr(slide, name) for name in _PLAIN_FIELDS} | {"id": astuple(slide.id)}
            for slide in self.slides
        ]
        record = json.dumps({"drift_since": self.drift_since, "slides": slides})
        arrays = {
            "format_version": np.array([_FORMAT_VERSION]),
            "size": np.array([self.size]),
            "record": np.frombuffer(record.encode(), np.uint8),
            "counts": np.array([(part.count, part.background) for part in sums], np.int64),
            "totals": np.array([part.total for part in sums if part.count], np.float64),
        }
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes, key: bytes = b"") -> Self:
        """Restore a window. The unkeyed hashes of format 1 become hashes under `key`."""
        stored = safetensors.numpy.load(data)
        version = stored["format_version"].item()
        check_format_version("A drift window", version, _FORMAT_VERSION, PcirError)
        window, totals = cls(stored["size"].item()), iter(stored["totals"])
        if version == 1:
            digests, counts = stored["keys"].tolist(), stored["counts"].tolist()
            for digest, part in zip(digests, map(RunningSum, counts, totals), strict=True):
                slide = SlideId(_keyed(digest, key) if digest else "")
                window.append(WindowSlide(slide, part, examined=replace(part)))
            return window
        record = json.loads(stored["record"].tobytes())
        window.drift_since = record["drift_since"]
        sums = (
            RunningSum(count, next(totals) if count else np.zeros(0), background)
            for count, background in stored["counts"].tolist()
        )
        for plain in record["slides"]:
            slide = SlideId(*plain.pop("id"))
            window.append(WindowSlide(slide, next(sums), examined=next(sums), **plain))
        return window


def _digest(name: str) -> int:
    """What format 1 stored. Keying this, and not the id, lets its windows be carried over."""
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) | 1


def _keyed(digest: int, key: bytes) -> str:
    return hmac.digest(key, digest.to_bytes(8), "sha256")[:8].hex()
