"""How many cores this process can keep busy.

A container sees all its host's cores. Threads for each of them spend its CPU limit in a fraction of
each period, and are then all stalled until the next.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# Batches scored at once. On the CPU each has its own cores, which beats sharing all of them.
LANES = 2


def available_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, or its CPU limit rounded up if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *map(math.ceil, _limits(root))])


def _limits(root: Path) -> Iterator[float]:
    """In cores, from the process's control groups and from each group above them."""
    mount = root / "sys/fs/cgroup"
    for version, group in _groups(root):
        # A container may have its own group mounted as the top, under a path that does not exist.
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # "max", like a missing file, means no limit.
                if version == 2:
                    quota, period = map(int, (mount / level / "cpu.max").read_text().split())
                else:
                    quota = int((mount / "cpu" / level / "cpu.cfs_quota_us").read_text())
                    period = int((mount / "cpu" / level / "cpu.cfs_period_us").read_text())
                if quota > 0:
                    yield quota / period


def _groups(root: Path) -> Iterator[tuple[int, PurePosixPath]]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                yield 1 if controllers else 2, PurePosixPath(path.lstrip("/"))
