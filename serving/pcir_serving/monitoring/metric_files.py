"""The memory-mapped files in which prometheus-client keeps each worker's metrics."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client.multiprocess import mark_process_dead

# Room for every series of some 400 sites.
_SIZES = {"counter": 2**20, "histogram": 2**20, "gauge_livesum": 2**16}


def reserve(folder: Path) -> None:
    """Claim this worker's disk blocks. Call it before the first metric is defined.

    The files are sparse, and filling a hole on a full disk kills the process.
    """
    if sys.platform != "linux":
        return
    with suppress(OSError):
        for kind in ("counter", "histogram"):
            for file in folder.glob(f"{kind}_*.db"):
                if not is_running(_pid(file)):
                    with file.open("r+b") as dead:  # It begins with the number of bytes in use.
                        dead.truncate(int.from_bytes(dead.read(4), sys.byteorder))
        forget_dead_gauges(folder)
        for kind, size in _SIZES.items():
            with (folder / f"{kind}_{os.getpid()}.db").open("ab") as ours:
                os.posix_fallocate(ours.fileno(), 0, size)


def forget_dead_gauges(folder: Path) -> None:
    """Delete the gauges of workers that have died, which would otherwise count for ever."""
    for file in folder.glob("gauge_live*.db"):
        if not is_running(_pid(file)):
            with suppress(FileNotFoundError):  # Another worker got there first.
                mark_process_dead(_pid(file), str(folder))


def is_running(pid: int) -> bool:
    """Tell whether a process is alive."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _pid(file: Path) -> int:
    return int(file.stem.rpartition("_")[2])
