"""Bounds the work that a worker holds, so that overload is a quick 429 and not a long wait."""

from contextlib import AbstractContextManager

from pcir_serving.errors import Overloaded
from pcir_serving.monitoring import metrics
from pcir_serving.settings import MIB, Settings

# MiB, patches and requests: about two seconds of work. On the CPU the model sets the pace, and on
# a GPU the worker's own ceiling does, which benchmarks/speed.py measures.
_CPU_QUEUE, _GPU_QUEUE = (80, 1280, 128), (256, 8192, 512)


class Capacity:
    """The bytes, patches and requests being read or scored. For the event loop only."""

    def __init__(self, settings: Settings, runtime: str = "cpu") -> None:
        mib, patches, requests = _CPU_QUEUE if runtime == "cpu" else _GPU_QUEUE
        # A request within its own limits must fit an empty queue, or no retry could succeed.
        self._max_bytes = int(max(settings.max_queue_mib or mib, settings.max_request_mib) * MIB)
        self._max_patches = max(settings.max_queue_patches or patches, settings.max_request_patches)
        self._max_requests = settings.max_queue_requests or requests
        self.bytes = self.patches = 0
        self.queued: set[Claim] = set()  # Not those being read, or slow senders could fill it.

    def check(self, *, size: int = 0, patches: int = 0) -> None:
        """Raise `Overloaded` unless this much more would fit now."""
        if (
            self.bytes + size > self._max_bytes
            or self.patches + patches > self._max_patches
            or (patches and len(self.queued) >= self._max_requests)
        ):
            raise Overloaded(
                f"The queue is full, with {self.patches} patches and {self.bytes / MIB:.1f} MiB. "
                "Send the request again in a second."
            )


class Claim(AbstractContextManager["Claim"]):
    """One request's share. It grows as bytes arrive, so a slow sender holds only what it sent."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self._size, self._patches = capacity, 0, 0

    def __exit__(self, *_: object) -> None:
        self.capacity.queued.discard(self)
        self._add(-self._size, -self._patches)

    def grow(self, *, size: int = 0, patches: int = 0) -> None:
        """Take more room, or raise `Overloaded`."""
        self.capacity.check(size=size, patches=patches)
        self._add(size, patches)
        if patches:
            self.capacity.queued.add(self)

    def _add(self, size: int, patches: int) -> None:
        if size:
            self._size += size
            self.capacity.bytes += size
            metrics.QUEUE_BYTES.set(self.capacity.bytes)
        if patches:
            self._patches += patches
            self.capacity.patches += patches
            metrics.QUEUE_PATCHES.set(self.capacity.patches)
