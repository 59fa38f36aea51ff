"""The memory-mapped files that hold each worker's metrics, in a folder that BentoML makes."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client.multiprocess import mark_process_dead

_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Room for every series of some 400 sites.
_SIZES = {"counter": 2**19, "histogram": 2**20, "gauge_livesum": 2**16}


def server_folder() -> Path:
    """Shared by one server's workers and by nobody else. It is empty at each start."""
    return Path(os.environ[_VARIABLE])


def reserve() -> None:
    """Claim this worker's disk blocks before the first metric is made.

    prometheus-client's files are sparse, and filling a hole on a full disk kills the process.
    """
    if _VARIABLE not in os.environ or sys.platform != "linux":
        return
    with suppress(OSError):
        for kind in ("counter", "histogram"):
            for file in server_folder().glob(f"{kind}_*.db"):
                if not is_running(_pid(file)):
                    with file.open("r+b") as dead:  # It begins with the number of bytes in use.
                        dead.truncate(int.from_bytes(dead.read(4), sys.byteorder))
        forget_dead_gauges()
        for kind, size in _SIZES.items():
            with (server_folder() / f"{kind}_{os.getpid()}.db").open("ab") as ours:
                os.posix_fallocate(ours.fileno(), 0, size)


def forget_dead_gauges() -> None:
    for file in server_folder().glob("gauge_live*.db"):
        if not is_running(_pid(file)):
            with suppress(FileNotFoundError):  # Another worker got there first.
                mark_process_dead(_pid(file), str(server_folder()))


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _pid(file: Path) -> int:
    return int(file.stem.rpartition("_")[2])
